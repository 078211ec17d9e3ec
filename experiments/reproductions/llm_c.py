"""The test in llm.c's test_gpt2.c: ten AdamW steps of GPT-2 on one batch. It writes their losses to a CSV file.

python experiments/reproductions/llm_c.py runs/llm_c.csv
"""

import sys

import jax
import numpy as np
import optax

import relpos_jax as rp
from relpos_jax import storage, tables
from relpos_jax.data.downloads import fetch
from relpos_jax.runs.loading import Run

ROWS, LENGTH, STEPS = 4, 64, 10


def first_batch(gpt2: Run) -> tuple[np.ndarray, np.ndarray]:
    """The inputs and the targets. llm.c opens each paragraph of Tiny Shakespeare with the end-of-text token."""
    paragraphs = fetch("tinyshakespeare").read_text("utf-8").split("\n\n")[:100]
    tokens = np.concatenate([gpt2.encode(f"{each}\n\n") for each in paragraphs])[: ROWS * LENGTH + 1]
    return tokens[:-1].reshape(ROWS, LENGTH), tokens[1:].reshape(ROWS, LENGTH)


def main(path: str) -> None:
    gpt2 = rp.load_pretrained("openai-community/gpt2")
    inputs, targets = first_batch(gpt2)
    optimizer = optax.adamw(1e-4, weight_decay=0.01)

    def loss(variables: dict) -> jax.Array:
        logits, _ = gpt2.model.apply(variables, inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    @jax.jit
    def take_step(variables: dict, state: optax.OptState) -> tuple[dict, optax.OptState, jax.Array]:
        before, gradient = jax.value_and_grad(loss)(variables)
        updates, state = optimizer.update(gradient, state, variables)
        return optax.apply_updates(variables, updates), state, before

    variables, state, rows = gpt2.variables, optimizer.init(gpt2.variables), []
    for step in range(1, STEPS + 1):
        variables, state, nats = take_step(variables, state)
        rows.append({"step": step, "metric": "loss", "value": float(nats)})
    storage.write(storage.resolve(path), tables.to_csv(rows, list(rows[0])))


if __name__ == "__main__":
    main(*sys.argv[1:])
