"""Adapters to third-party libraries, built on the public clients. Each library is an optional extra."""
