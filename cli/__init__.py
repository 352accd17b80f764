"""The `modelport` command."""
