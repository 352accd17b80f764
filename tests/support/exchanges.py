"""Encodes a request body with a codec directly, without transforms."""

import json

from msgspec import Raw

from modelport.domain.jsontext import encode_json
from modelport.domain.request import Settings
from modelport.domain.wire.codec import WireCall
from modelport.domain.wire.dialect import Dialect

_DEFAULT_DIALECT = Dialect()
_DEFAULT_SETTINGS = Settings()


def encode_request(
    codec,
    exchanges,
    *,
    dialect=_DEFAULT_DIALECT,
    system=(),
    tools=(),
    tool_choice=None,
    settings=_DEFAULT_SETTINGS,
    output=None,
):
    """Return the JSON body and the rule of each change."""
    changes = []
    turns = [
        Raw(encode_json(turn))
        for exchange in exchanges
        for turn in codec.encode_exchange(exchange, dialect, changes)
    ]
    declarations = [Raw(encode_json(codec.encode_tool(tool, dialect, settings.options))) for tool in tools]
    call = WireCall("m", dialect, system, turns, declarations, tool_choice, settings, output, 0, changes)
    return json.loads(encode_json(codec.encode_body(call))), [change.rule for change in changes]
