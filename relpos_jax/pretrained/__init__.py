"""Hugging Face checkpoints as our Transformer. A file for each family says what its options and tensors mean."""
