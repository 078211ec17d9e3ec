"""Computes the formula on NVIDIA GPUs, by Triton kernels or by cuDNN."""
