"""The sample stream module of each protocol, keyed by protocol id."""

from importlib import import_module

from modelport.domain.wire.codec import BUILTIN_PROTOCOLS

from .calls import ScriptedTransport, make_custom_layer, make_stream_response

STREAM_MODULES = {
    name: import_module(f"tests.support.streams.{name.replace('-', '_')}") for name in BUILTIN_PROTOCOLS
}


def make_protocol_layer(protocol, *chunks, **options):
    """Return a layer whose only model returns the same body for every request."""
    headers = {"content-type": STREAM_MODULES[protocol].CONTENT_TYPE}
    return make_custom_layer(
        protocol, ScriptedTransport(lambda: make_stream_response(*chunks, headers=headers)), **options
    )
