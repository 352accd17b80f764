"""Tool declaration, selection, permissions and results."""
