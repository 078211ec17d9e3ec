"""The copying probe, on models whose behaviour is known."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.distributed import one_device
from relpos_jax.evaluation.copying import copying
from relpos_jax.evaluation.scorer import Scorer
from tests.data.files import load


@rp.register_model("induction")
class Induction(nn.Module):
    """It predicts what followed the same token before, within its window."""

    config: rp.ModelConfig

    def init_memory(self, batch_size):
        return ()

    def __call__(self, tokens, memory, **_):
        distance = np.arange(tokens.shape[1])[:, None] - np.arange(tokens.shape[1])
        matches = (tokens[:, :, None] == tokens[:, None]) & (distance > 0) & (distance < self.config.window)
        return 20 * matches @ jax.nn.one_hot(jnp.roll(tokens, -1, axis=1), 256), memory


@pytest.mark.parametrize(("window", "second", "conclusion"), [(28, 0, "yes"), (5, np.log(256), "no")])
def test_only_the_context_predicts_the_second_showing(corpus, window, second, conclusion):
    scorer = Scorer(Induction(rp.ModelConfig(architecture="induction", window=window)), {}, one_device())
    found = copying(scorer, load(corpus), most_keys=16)
    assert (found.tokens, found.conclusion) == (8, conclusion)
    assert (found.first, found.second) == pytest.approx((np.log(256), second), abs=1e-4)
