"""Settings: their schema, reading them, laying them over each other, and when two name the same run."""
