"""The formula on TPU v5e and later, as Pallas kernels or by splash attention."""
