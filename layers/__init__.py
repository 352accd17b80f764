"""Composition: a `Layer` defines the services that a client uses."""

from .layer import Layer, isolated, live

__all__ = ["Layer", "isolated", "live"]
