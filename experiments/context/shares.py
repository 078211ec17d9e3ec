"""Compiles a step with its sequence split over CPU devices, and prints what one device has to do.

Each figure is over an even share of what a single device needs. Nothing is run.
"""

import argparse

import jax
import numpy as np
from jax.sharding import Mesh

from relpos_jax import sharding
from relpos_jax.config import parse
from relpos_jax.config.resolve import resolve
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.batch import Batch
from relpos_jax.evaluation import programs
from relpos_jax.model.architectures import language_model
from relpos_jax.runs.base_models import open_base_model
from relpos_jax.training.state import mesh_of_a_run
from relpos_jax.training.step import trace_step

_MODEL = ["model.num_layers=2", "model.d_model=256", "train.batch_size=1", "eval.split=validation"]


def needs(settings: list[str], job: str) -> np.ndarray:
    """Returns a device's FLOPs and temporary bytes."""
    config = resolve(parse.read(None, _MODEL + settings), open_base_model)
    with jax.set_mesh(mesh := mesh_of_a_run(config)):
        traced = trace_step(config, mesh) if job == "train" else _trace_scoring(config, mesh, job == "stream")
        compiled = traced.lower().compile()
    return np.array([compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes])


def _trace_scoring(config: RunConfig, mesh: Mesh, has_a_cache: bool) -> jax.stages.Traced:
    length, params = config.train.segment_length, sharding.placed_weights(mesh, config.model)
    model = language_model(config.model.streaming(length, memory_length=length) if has_a_cache else config.model)
    state = programs.empty_state(model, mesh, 1, length) if has_a_cache else None
    batch = programs.put(mesh, Batch.empty((1, length)))
    return programs.trace_losses(model, mesh, length if has_a_cache else None, params, state, batch, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", default=["rope", "alibi", "t5", "shaw", "xl"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[8192, 81_920])
    parser.add_argument("--devices", nargs="+", type=int, default=[4, 8])
    parser.add_argument("--set", action="append", default=[], help="{length} in a value stands for the length")
    parser.add_argument("--job", choices=["train", "score", "stream"], default="train")
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", max(arguments.devices))
    for scheme in arguments.schemes:
        for length in arguments.lengths:
            settings = [f"model.scheme={scheme}", f"train.segment_length={length}"]
            settings += [each.format(length=length) for each in arguments.set]
            whole = needs(settings, arguments.job)
            for devices in arguments.devices:
                flops, size = devices * needs([*settings, f"mesh.context={devices}"], arguments.job) / whole
                print(f"{scheme:10} {length:6} on {devices}: FLOPs {flops:.2f}, memory {size:.2f}", flush=True)


if __name__ == "__main__":
    main()
