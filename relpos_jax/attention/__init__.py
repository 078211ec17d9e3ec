"""Attention with offset terms. For query i and key j, in each head:

    n     = clip((j - i) - first_offset, 0, N - 1)
    s_ij  = scale * q_i . (k_j + keys[n]) + bias[n]
    out_i = sum_j softmax_j(s_ij) * (v_j + values[n])

Every backend computes this formula, and none knows a scheme by name.
"""
