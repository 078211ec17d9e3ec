"""Corpora that are token ids already, read where they lie."""
