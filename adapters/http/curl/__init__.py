"""The default HTTP backends: libcurl's multi-socket API, run by the calling thread or an event loop."""
