"""Reasoning tags and tool calls that open-weight models generate in their reply text."""
