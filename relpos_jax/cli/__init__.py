"""Implements the `relpos` command."""
