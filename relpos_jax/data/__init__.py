"""Turns corpora and synthetic tasks into batches of tokens."""
