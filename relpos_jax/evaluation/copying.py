"""The copying probe: can a model use its context at all?

It is shown some random tokens, and then the same ones again. Nothing but the context can predict the second showing,
so a loss there below that of guessing means that the model copies, as induction heads do (Olsson et al. 2022).
"""

import math
from typing import NamedTuple

import numpy as np

from relpos_jax.data.corpus import Corpus
from relpos_jax.data.tasks.problems import Problem
from relpos_jax.evaluation.layout import Rows
from relpos_jax.evaluation.scorer import Scorer

MOST_TOKENS = 14
_ROWS = 64
_SAMPLED_TEXT = 1 << 14

# A model that only favours tokens that it has seen lately already gains a little.
_WEAK_DROP = 0.1


class Copying(NamedTuple):
    """Holds the mean loss in nats on each showing of `tokens` tokens, less its first, and that of an even guess."""

    tokens: int
    first: float
    second: float
    chance: float

    @property
    def conclusion(self) -> str:
        if self.second >= (1 - _WEAK_DROP) * self.first:
            return "no"
        return "yes" if self.second < self.chance else "weakly"


def copying(scorer: Scorer, corpus: Corpus, most_keys: int) -> Copying | None:
    """Shows tokens drawn evenly from some held-out text. Returns None if two showings do not fit `most_keys`."""
    start = corpus.tokenizer.start_token
    known = np.setdiff1d(corpus.sample(16, _SAMPLED_TEXT // 16).targets, [start])
    count = min(MOST_TOKENS, most_keys // 2, len(known))
    if count < 2:
        return None
    # NumPy promises the same raw bits in every version, but not the same permutations.
    order = np.argsort(np.random.PCG64(0).random_raw((_ROWS, len(known))), axis=1, kind="stable")
    targets = np.tile(known[order[:, :count]], 2).astype(np.int32)
    nats = np.zeros(targets.shape)
    for each in scorer.score(Rows.of([Problem.of_tokens(row, row >= 0, start) for row in targets], start)):
        nats[each.rows, each.places] = each.nats
    first, second = (float(each[:, 1:].mean()) for each in np.split(nats, 2, axis=1))
    return Copying(count, first, second, math.log(len(known)))
