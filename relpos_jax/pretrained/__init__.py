"""Loads and exports Hugging Face checkpoints. A file for each family says what its options and tensors mean."""
