"""Two of our tasks in the lowest bytes, so that their models may have as few tokens as Huang et al.'s."""

import string

import numpy as np

import relpos_jax as rp
from relpos_jax.data.tasks import built_in


def renumber(kind: str, symbols: str, vocab_size: int) -> None:
    """Registers the built-in task anew. Byte 0 is kept for the start token, and the newline for the end token."""
    free = [byte for byte in range(1, vocab_size) if byte != ord("\n")]
    numbers = dict(zip(map(ord, symbols), free[: len(symbols)], strict=True))

    @rp.register_task(kind, vocab_size=vocab_size)
    def task(rng: np.random.Generator, size: int) -> tuple[str, str]:
        prompt, answer = (x.decode() if isinstance(x, bytes) else x for x in getattr(built_in, kind)(rng, size))
        return prompt.translate(numbers), answer.translate(numbers)


renumber("majority", string.ascii_lowercase + "=", vocab_size=29)
renumber("binary_copy", "01=", vocab_size=11)
