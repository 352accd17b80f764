"""Models, providers and the routes to them."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Final, Literal

from attrs import evolve, field, fields, frozen

from .http import DEFAULT_CONNECT_TIMEOUT_S, SECRET_MASK, mask_fields, mask_url
from .ids import ModelID, ModelRef, ProtocolID, ProviderID
from .jsonvalue import EMPTY_OBJECT, JsonObject, freeze_object
from .messages import Origin
from .record import Record

type Source = Literal["env", "config", "custom", "api"]
MODALITIES: Final[frozenset[str]] = frozenset({"text", "image", "audio", "video", "pdf"})
OPENAI_COMPATIBLE_PACKAGE: Final = "@ai-sdk/openai-compatible"


@frozen(eq=False, repr=False)
class Api(Record):
    """A model's endpoint: its `id` in requests, its base `url`, and the `npm` package for its protocol.

    `protocol` is set only by config. It overrides the package, the loader and the catalog's `shape`.
    """

    id: str
    url: str = field(default="", repr=lambda url: repr(mask_url(url)))
    npm: str = OPENAI_COMPATIBLE_PACKAGE
    shape: str | None = None
    protocol: ProtocolID | None = None


@frozen(eq=False, repr=False)
class Modalities(Record):
    """The content types that a model accepts or produces. `"image" in modalities` also works."""

    text: bool = True
    image: bool = False
    audio: bool = False
    video: bool = False
    pdf: bool = False

    def __contains__(self, name: str) -> bool:
        return name in MODALITIES and getattr(self, name)


@frozen(eq=False, repr=False)
class Capabilities(Record):
    """A model's features.

    `temperature`, `reasoning`, `attachment` (files), `toolcall` (function calling) and `structured_output`
    are true if supported. `input` and `output` are its modalities. `interleaved` is the name of the field
    in which reasoning is replayed, or a boolean if the catalog names none.
    """

    temperature: bool = False
    reasoning: bool = False
    attachment: bool = False
    toolcall: bool = True
    structured_output: bool = False
    input: Modalities = Modalities()
    output: Modalities = Modalities()
    interleaved: str | bool = False


@frozen(eq=False, repr=False)
class CacheCost(Record):
    """Cache `read` and `write` prices in USD per million tokens, or `None` if the catalog has none."""

    read: Decimal | None = None
    write: Decimal | None = None


@frozen(eq=False, repr=False)
class Cost(Record):
    """`input`, `output`, `cache` and `reasoning` prices in USD per million tokens.

    `tiers` pairs a prompt size in tokens with the prices above that size, in ascending order.
    `input_audio` and `output_audio` are the prices of audio tokens, or `None` if the catalog has none.
    """

    input: Decimal
    output: Decimal
    cache: CacheCost = CacheCost()
    reasoning: Decimal | None = None
    tiers: tuple[tuple[int, Cost], ...] = ()
    input_audio: Decimal | None = None
    output_audio: Decimal | None = None


@frozen(eq=False, repr=False)
class Limit(Record):
    """The `context` window and the maximum `output` and `input`, in tokens. 0 (the default) is unknown."""

    context: int = 0
    output: int = 0
    input: int = 0


@frozen(eq=False, repr=False)
class Model(Record):
    """A model of one provider.

    `id` and `provider_id` identify it, and `api` is its endpoint. `name`, `family`, `status`,
    `release_date`, `capabilities` and `limit` describe it. `cost` is `None` if no price is known.
    `options` and `headers` are defaults for each request. `variants` maps a variant name to its options.
    `type` is `chat` (the default) or another catalog type, such as `embedding`, `image` or `speech`.
    """

    id: ModelID
    provider_id: ProviderID
    api: Api
    name: str = ""
    family: str = ""
    capabilities: Capabilities = Capabilities()
    cost: Cost | None = None
    limit: Limit = Limit()
    status: str = "active"
    release_date: str = ""
    options: JsonObject = field(default=EMPTY_OBJECT, converter=freeze_object, repr=False)
    headers: Mapping[str, str] = field(default=EMPTY_OBJECT, converter=freeze_object, repr=False)
    variants: Mapping[str, JsonObject] = field(default=EMPTY_OBJECT, converter=freeze_object, repr=False)
    type: str = "chat"

    @property
    def ref(self) -> ModelRef:
        """The model's full name."""
        return ModelRef(self.provider_id, self.id)

    def __reduce__(self) -> tuple[object, ...]:
        """Mask credentials, since every pickled reply, run and error contains its model.

        Any header can contain an `{env:}` value, so only the values of `*-beta` headers are kept.
        """
        masked_model = evolve(
            self,
            api=evolve(self.api, url=mask_url(self.api.url)),
            headers={
                name: text if name.endswith("-beta") else SECRET_MASK for name, text in self.headers.items()
            },
            options=mask_fields(self.options),
            variants=mask_fields(self.variants),
        )
        return Model, tuple([getattr(masked_model, attribute.name) for attribute in fields(Model)])


@frozen(eq=False, repr=False)
class Provider(Record):
    """An available provider, with its `id`, display `name`, `options` and `models` by id.

    `source` is the origin of its credential or setup. `env` lists its environment variables.
    """

    id: ProviderID
    name: str
    source: Source
    env: tuple[str, ...] = ()
    options: JsonObject = field(default=EMPTY_OBJECT, converter=freeze_object, repr=False)
    models: Mapping[ModelID, Model] = field(factory=dict, repr=False)


@frozen(eq=False, repr=False)
class Timeouts(Record):
    """Timeouts in seconds. `None` disables one.

    `header_s` (default 300) is for the response headers, `chunk_s` (300) for the gap between chunks,
    `total_s` (`None`) for the total duration, and `connect_s` (10) for connecting.
    """

    header_s: float | None = 300.0
    chunk_s: float | None = 300.0
    total_s: float | None = None
    connect_s: float | None = DEFAULT_CONNECT_TIMEOUT_S


@frozen(eq=False, repr=False)
class Route(Record):
    """A resolved model, without its credential.

    `package` is the `npm` name without `@ai-sdk/`, such as `openai-compatible`, `google-vertex/anthropic`
    or `@openrouter/ai-sdk-provider`. `wire_id` is the model id in requests, after any region prefix or
    deployment name. The URL is `base_url`, then `path` (the codec's own if `None`), then `query`. `body` is
    merged over each request's body, where a `None` removes the key. `non_streaming_path` (default `None`)
    replaces `path` in a non-streaming request.
    """

    model: Model
    provider: Provider
    protocol: ProtocolID
    package: str
    base_url: str
    wire_id: str
    path: str | None = None
    query: Mapping[str, str] = field(default=EMPTY_OBJECT, converter=freeze_object, repr=False)
    headers: Mapping[str, str] = field(default=EMPTY_OBJECT, converter=freeze_object, repr=False)
    body: JsonObject = field(default=EMPTY_OBJECT, converter=freeze_object, repr=False)
    timeouts: Timeouts = Timeouts()
    non_streaming_path: str | None = field(default=None, kw_only=True)

    @property
    def origin(self) -> Origin:
        """The `Origin` of this route's replies."""
        return Origin(self.provider.id, self.model.id, self.protocol)
