"""Trains a small model, and measures what skipping far keys does to it on held-out text. Use an idle CPU.

The control is `blockwise` with no skipping, which differs from the C++ kernel only in how it rounds.
"""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np

import relpos_jax as rp
from relpos_jax.attention import reach
from relpos_jax.attention.cpu import backend as cpu
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.selftest import relative_error
from relpos_jax.runs.loading import Run

MODEL = {"num_layers": 4, "d_model": 192, "num_heads": 8}
TRAIN = {"steps": 1500, "batch_size": 4, "segment_length": 512, "learning_rate": 2e-3}
TILE = 64


def loss_and_gradient(run: Run, tokens: np.ndarray, backend: str = "cpu") -> Callable[[], tuple]:
    """Compiles it now, under whatever is patched. It gives each token's loss, and the gradient of their mean."""
    model = rp.Transformer(dataclasses.replace(run.model.config, backend=backend))

    def mean_loss(variables: dict) -> tuple[jax.Array, jax.Array]:
        losses, _ = model.apply(variables, tokens[:, :-1], tokens[:, 1:], method="token_losses")
        return losses.nats.mean(), losses.nats

    jax.clear_caches()
    compiled = jax.jit(jax.grad(mean_loss, has_aux=True)).lower(run.variables).compile()
    return lambda: jax.block_until_ready(compiled(run.variables))


def share_of_tiles(run: Run, tokens: np.ndarray) -> float:
    """Counts the causal tiles that are in reach, over all layers and heads."""
    shares = []

    def note(first: np.ndarray) -> None:
        in_each_row = np.arange(1, first.shape[2] // TILE + 1)
        shares.append(float((in_each_row - np.array(first)[..., ::TILE] // TILE).mean() / in_each_row.mean()))

    def find_and_note(operands: Operands) -> reach.Reach:
        jax.debug.callback(note, (found := reach.find_reach(operands)).first)
        return found

    with mock.patch.object(cpu, "find_reach", find_and_note):
        loss_and_gradient(run, tokens)()
    jax.effects_barrier()
    return statistics.mean(shares)


def measure(run: Run, tokens: np.ndarray) -> str:
    skipping = loss_and_gradient(run, tokens)
    with mock.patch.object(reach, "LEAST_OFFSETS", 2**31):
        whole, control = loss_and_gradient(run, tokens), loss_and_gradient(run, tokens, "blockwise")

    def seconds(call: Callable[[], tuple]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    cost = statistics.median(seconds(skipping) / seconds(whole) for _ in range(3))
    expected = whole()
    changes = " | ".join(change(each(), expected) for each in (skipping, control))
    return f"{share_of_tiles(run, tokens):.0%} | {cost:.2f} | {changes}"


def change(found: tuple, expected: tuple) -> str:
    """Gives the largest change in a token's loss, and the relative change in the whole gradient."""
    gradients = [np.concatenate([x.ravel() for x in jax.tree.leaves(each[0])]) for each in (found, expected)]
    return f"{abs(found[1] - expected[1]).max():.0e}, {relative_error(*gradients):.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a folder of text to train on")
    parser.add_argument("held_out", help="a file of text that is not in its training split")
    parser.add_argument("workdir")
    parser.add_argument("--lengths", type=int, nargs="*", default=[2048, 8192, 16384])
    arguments = parser.parse_args()
    with open(arguments.held_out, encoding="utf-8") as file:
        text = file.read()

    print("| Scheme | Length | Tiles visited | Time | Change in loss, and in gradient | The control's |")
    print("|---|--:|--:|--:|--:|--:|")
    for kind in ("alibi", "fox"):
        settings = {"model": MODEL | {"scheme": kind}, "train": TRAIN, "data": {"source": arguments.source}}
        run = rp.train(f"{arguments.workdir}/{kind}", settings)
        for length in arguments.lengths:
            print(f"| {kind} | {length:,} | {measure(run, run.encode(text)[None, : length + 1])} |", flush=True)


if __name__ == "__main__":
    main()
