"""Measures how modelport scales on every kind of large input."""
