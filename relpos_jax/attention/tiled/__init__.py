"""The backends that cut the scores into tiles share this code."""
