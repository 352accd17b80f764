"""Token estimation, and history trimming to the size of a context window."""
