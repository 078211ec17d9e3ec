"""Computes the formula by one call of a C++ kernel. Memory is linear in the length."""
