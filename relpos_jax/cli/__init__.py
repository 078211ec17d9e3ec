"""The `relpos` command."""
