"""Computes attention with offset terms. For query i and key j, in each head:

    n     = clip((j - i) - first_offset, 0, N - 1)
    s_ij  = scale * (q_i . k_j + q_i . keys[n] + queries[n] . k_j) + bias[n] + key_bias[j]
    out_i = sum_j softmax_j(s_ij) * (v_j + values[n])

A scheme may give another q and k for pairs that are `far` apart. It may also `rewrite` rows of s, which JAX then
computes.

A backend is a function from `Operands` to the output, and knows no scheme by name. Read `reference` first.
Each faster one has a folder, and `tiled` holds what three of them share. `dispatch` chooses among the `kernels`, by the
call, the device, and the results of their `selftest`.
"""
