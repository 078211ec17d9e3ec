"""Computes the formula in tiles, in pure JAX, with its own backward pass. Memory is linear in the length."""
