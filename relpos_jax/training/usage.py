"""Measures how much of the devices a run uses: its share of their peak FLOP/s, and its peak memory."""

import resource
import sys

import jax
import numpy as np
from jax.sharding import Mesh

from relpos_jax.config.schema import RunConfig
from relpos_jax.model.weights import weight_roles, weight_shapes
from relpos_jax.runs.metrics_log import LogRow

# The makers' figures for dense bfloat16 products, by JAX's `device_kind`.
PEAK_TFLOPS = {
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA L4": 121,
    "NVIDIA L40S": 362,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H200": 989,
    "NVIDIA B200": 2250,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
}


def flops_per_token(config: RunConfig) -> float:
    """Counts the FLOPs of a training step's products: two for each multiply-add forward, and four backward.

    Attention counts the keys within the causal mask and the window. A scheme's own work, recomputing under
    `remat`, and projecting the memory again are left out, so that schemes are held to the same count.
    """
    model = config.model
    weights, roles = (jax.tree.leaves(each(model)) for each in (weight_shapes, weight_roles))
    in_layers = sum(x.size for x, role in zip(weights, roles, strict=True) if role.is_matrix)
    in_the_head = model.vocab_size * model.d_model

    keys_seen = model.memory_length + np.arange(1, config.train.segment_length + 1)
    windows = [model.layer(i).window or np.inf for i in range(model.num_layers)]
    keys_in_all_layers = sum(float(np.minimum(keys_seen, window).mean()) for window in windows)
    in_attention = keys_in_all_layers * 2 * model.num_heads * model.head_size
    return 6 * (in_layers + in_the_head + in_attention)


class Usage:
    def __init__(self, config: RunConfig, mesh: Mesh) -> None:
        self._devices = mesh.local_devices
        self._flops_per_token = flops_per_token(config)
        self._peak_flops = PEAK_TFLOPS.get(self._devices[0].device_kind, 0) * 1e12 * mesh.size

    def measure(self, tokens_per_second: float) -> LogRow:
        return self.speed(tokens_per_second) | {"peak_memory_mib": round(self._peak_bytes() / 2**20)}

    def speed(self, tokens_per_second: float) -> LogRow:
        row = {"tokens_per_second": round(tokens_per_second, 1)}
        if self._peak_flops:
            row["share_of_peak_flops"] = tokens_per_second * self._flops_per_token / self._peak_flops
        return row

    def _peak_bytes(self) -> int:
        """Returns the peak of this host's fullest device or, where devices keep no count, that of the process."""
        counts = [stats for device in self._devices if (stats := device.memory_stats())]
        if counts:  # A TPU counts a program's temporary memory as reserved.
            return max(each.get("peak_bytes_in_use", 0) + each.get("peak_bytes_reserved", 0) for each in counts)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
