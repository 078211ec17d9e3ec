"""Measuring a run. Each protocol scores every token exactly once, at any batch size."""
