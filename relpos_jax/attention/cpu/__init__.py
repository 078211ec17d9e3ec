"""The formula as one call of a C++ kernel. Memory is linear in the length."""
