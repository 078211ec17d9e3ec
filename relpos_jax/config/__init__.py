"""Reads settings, lays them over each other, and turns them into a typed config that names a run."""
