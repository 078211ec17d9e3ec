"""Reads corpora that are token ids already, where they lie."""
