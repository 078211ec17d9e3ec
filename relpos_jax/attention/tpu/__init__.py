"""Computes the formula on TPU v5e and later, by Pallas kernels or by splash attention."""
