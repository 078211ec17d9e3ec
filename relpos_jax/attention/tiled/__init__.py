"""What the backends that cut the scores into tiles share."""
