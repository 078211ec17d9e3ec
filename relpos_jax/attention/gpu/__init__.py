"""The formula on NVIDIA GPUs, as Triton kernels or by cuDNN."""
