"""The catalog: an index of providers whose models are decoded on demand, and its stored form."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any, Final, Literal

import msgspec

from ..ids import ModelID, ProviderID
from ..jsontext import decode_json, encode_json
from .entries import ModelEntry, ProviderEntry

type DecodedCatalog = dict[ProviderEntry, dict[ModelID, ModelEntry]]

_decode_model_entry: Final = msgspec.json.Decoder(ModelEntry, strict=False).decode


class ModelEntries(Mapping[ModelID, ModelEntry]):
    """One provider's model entries. Each is validated on access, and an invalid one is omitted."""

    __slots__ = ("_decoded_entries", "_raw_entries")

    def __init__(self, raw_entries: Mapping[str, Any]) -> None:
        self._raw_entries = raw_entries
        self._decoded_entries: dict[ModelID, ModelEntry] = {}

    def __getitem__(self, model_id: ModelID) -> ModelEntry:
        entry = self._decoded_entries.get(model_id)
        if entry is None:
            entry = self._decoded_entries[model_id] = self._decode_entry(model_id)
        return entry

    def find_entry(self, model_id: str) -> ModelEntry | None:
        """Return `get(model)`, without the cost of an exception for an unknown id."""
        is_unknown = type(self._raw_entries) is dict and model_id not in self._raw_entries
        return None if is_unknown else self.get(ModelID(model_id))

    def _decode_entry(self, model_id: ModelID) -> ModelEntry:
        raw_entry = self._raw_entries[model_id]
        try:
            if isinstance(raw_entry, msgspec.Raw):
                return _decode_model_entry(raw_entry)
            return msgspec.convert(raw_entry, ModelEntry, strict=False)
        except ValueError, RecursionError:
            raise KeyError(model_id) from None

    def __iter__(self) -> Iterator[ModelID]:
        return iter(self.decode_all())

    def __len__(self) -> int:
        return len(self.decode_all())

    def list_ids(self) -> list[ModelID]:
        """Return every id without decoding its entry, so an id may name an invalid or deprecated model."""
        return [ModelID(model_id) for model_id in self._raw_entries if isinstance(model_id, str) and model_id]

    def is_listed_after(self, model_id: str, other_id: str) -> bool:
        """Return whether `model_id` is listed after `other_id`."""
        return next(key for key in self._raw_entries if key in (model_id, other_id)) == other_id

    def decode_all(self) -> dict[ModelID, ModelEntry]:
        """Decode and return every valid entry."""
        return {model_id: entry for model_id in self.list_ids() if (entry := self.get(model_id)) is not None}


class Catalog:
    """An index of providers. `read_models` returns one provider's models, as dicts or as undecoded JSON."""

    __slots__ = ("_read_models", "providers")

    def __init__(
        self,
        providers: Mapping[ProviderID, ProviderEntry],
        read_models: Callable[[ProviderID], Mapping[str, Any]],
    ) -> None:
        self.providers = providers
        self._read_models = read_models

    def models(self, provider_id: ProviderID) -> ModelEntries:
        """Return the provider's model entries, which are empty for an unknown provider."""
        return ModelEntries(self._read_models(provider_id) if provider_id in self.providers else {})

    def decode_all(self) -> DecodedCatalog:
        """Return every provider with its valid models, all decoded."""
        return {entry: self.models(provider_id).decode_all() for provider_id, entry in self.providers.items()}


def build_catalog(catalog_json: Mapping[str, Any]) -> Catalog:
    """Build a catalog from a value in the schema of `api.json`. Invalid providers are omitted."""
    entries = (
        _parse_provider_entry(provider_id, raw_entry) for provider_id, raw_entry in catalog_json.items()
    )
    return Catalog(
        {entry.id: entry for entry in entries if entry},
        lambda provider_id: catalog_json[provider_id]["models"],
    )


def _parse_provider_entry(provider_id: str, raw_entry: Any) -> ProviderEntry | None:
    if not isinstance(raw_entry, Mapping) or not isinstance(raw_entry.get("models"), Mapping):
        return None
    non_null_fields = {key: value for key, value in raw_entry.items() if value is not None}
    try:
        entry = msgspec.convert({"name": provider_id, **non_null_fields, "id": provider_id}, ProviderEntry)
    except ValueError:
        return None
    return entry if entry.id and "/" not in entry.id else None


def parse_catalog(json_bytes: bytes) -> Catalog:
    """Parse the contents of an `api.json`. Raise `ValueError` if it contains no provider."""
    catalog_json = decode_json(json_bytes)
    catalog = build_catalog(catalog_json if isinstance(catalog_json, dict) else {})
    if not catalog.providers:
        raise ValueError("The catalog contains no provider in the schema of models.dev's api.json.")
    return catalog


_CHECKSUM_SIZE_BYTES: Final = 4
_MAX_CACHED_BLOCKS: Final = 16


class PackedCatalog(msgspec.Struct, frozen=True, dict=True):
    """A stored catalog: a checksum, then MessagePack with the index and a compressed block per provider.

    `made_at` is in seconds since the epoch.
    """

    version: Literal[1]
    made_at: float
    providers: tuple[ProviderEntry, ...]
    blocks: dict[str, bytes]

    @cached_property
    def catalog(self) -> Catalog:
        """The catalog, which decompresses a provider's block on first access."""
        blocks = self.blocks

        @lru_cache(_MAX_CACHED_BLOCKS)
        def read_block(provider_id: ProviderID) -> Mapping[str, Any]:
            return msgspec.json.decode(zlib.decompress(blocks[provider_id]), type=dict[str, msgspec.Raw])

        return Catalog({entry.id: entry for entry in self.providers}, read_block)


def pack_catalog(providers: DecodedCatalog, made_at: float) -> bytes:
    """Serialize `providers` for storage."""
    blocks = {
        str(entry.id): zlib.compress(encode_json(_omit_none_values(msgspec.to_builtins(models))), 9)
        for entry, models in providers.items()
    }
    body = msgspec.msgpack.encode(PackedCatalog(1, made_at, tuple(providers), blocks))
    return _compute_checksum(body) + body


def unpack_catalog(packed_bytes: bytes) -> PackedCatalog | None:
    """Parse the output of `pack_catalog`. Return `None` if it is corrupt or has another version."""
    body = memoryview(packed_bytes)[_CHECKSUM_SIZE_BYTES:]
    if packed_bytes[:_CHECKSUM_SIZE_BYTES] != _compute_checksum(body):
        return None
    try:
        return msgspec.msgpack.decode(body, type=PackedCatalog)
    except ValueError:
        return None


def _compute_checksum(body: bytes | memoryview) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_SIZE_BYTES)


def _omit_none_values(value: Any) -> Any:
    """Remove the keys whose value is `None`, since an absent key decodes to `None`."""
    if isinstance(value, dict):
        return {key: _omit_none_values(child) for key, child in value.items() if child is not None}
    return [_omit_none_values(child) for child in value] if isinstance(value, (list, tuple)) else value
