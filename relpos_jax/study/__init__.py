"""Variants x seeds, their statistics, and the report."""
