"""Our `majority` in the lowest 29 bytes, so that its model may have as few tokens as Huang et al.'s."""

import string

import numpy as np

import relpos_jax as rp
from relpos_jax.data.tasks import built_in

VOCAB_SIZE = 29

# Of these, 0 is the start token, and the newline is the end token.
_FREE = [byte for byte in range(1, VOCAB_SIZE) if byte != ord("\n")]
_RENUMBERED = dict(zip(map(ord, string.ascii_lowercase + "="), _FREE, strict=True))


@rp.register_task("majority", vocab_size=VOCAB_SIZE)
def majority(rng: np.random.Generator, size: int) -> tuple[str, str]:
    prompt, answer = (x.decode() if isinstance(x, bytes) else x for x in built_in.majority(rng, size))
    return prompt.translate(_RENUMBERED), answer.translate(_RENUMBERED)
