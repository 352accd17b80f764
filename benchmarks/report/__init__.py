"""Renders measurements as the tables and chart of docs/benchmarks.md."""
