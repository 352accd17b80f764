"""Layers for your tests: a scripted model, a fake clock and recordings."""

from typing import TYPE_CHECKING

# Lazy, because pytest imports this package at startup wherever modelport is installed.
lazy from .clock import FakeClock as FakeClock
lazy from .playback import Stall as Stall
lazy from .recording.record import record as record
lazy from .recording.replay import ReplayMismatch as ReplayMismatch, replay as replay
lazy from .scripted.codec import Sent as Sent
lazy from .scripted.model import ScriptedModel as ScriptedModel, ScriptExhausted as ScriptExhausted
lazy from .scripted.steps import (
    Call as Call,
    HttpError as HttpError,
    Output as Output,
    Stop as Stop,
    Turn as Turn,
)

if not TYPE_CHECKING:  # Type checkers read the imports above.
    __all__ = [name for name in dir() if name[0].isalpha() and name != "TYPE_CHECKING"]
