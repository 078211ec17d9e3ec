"""Stores and loads a run: its folder, its checkpoints, its records and the base model that it starts from."""
