"""Training reads a corpus in the order that suits the model."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.config import parse
from relpos_jax.config.resolve import resolve
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.permutation import permuted
from relpos_jax.data.split import Split
from relpos_jax.data.tokenizers import Tokenizer

COUNTING = Corpus("counting", "counting", Tokenizer(), {"train": Split(np.arange(3200), np.array([3200]), -1)})


@rp.register_model("with_a_running_sum")
class WithARunningSum(nn.Module):
    config: rp.ModelConfig

    def init_memory(self, batch_size):
        return jnp.zeros((batch_size, 1))

    @nn.compact
    def __call__(self, tokens, memory, document_ids=None, token_mask=None, deterministic=True):
        return nn.Embed(256, 256)(tokens), memory + tokens.sum(axis=1, keepdims=True)


def ordered(corpus=COUNTING, **given):
    return resolve(parse.read({"model.memory_length": 0} | given), None).in_training_order(corpus)


def starts(corpus, steps, seed=0):
    return np.array([corpus.training_batch(seed, step, np.arange(2), 2, 16).targets[0, 0] for step in steps])


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_a_permutation_has_every_number_once(count):
    assert sorted(permuted(i, count, 7) for i in range(count)) == list(range(count))


def test_a_model_with_no_memory_reads_windows_in_an_order_and_with_cuts_that_change():
    corpus = ordered()
    first, second = starts(corpus, range(200)).reshape(2, 100)
    assert (np.abs(np.diff(first)) == 16).mean() < 0.1
    assert len(set(starts(corpus, range(0, 2000, 100)) % 16)) > 8
    assert (first == starts(corpus, range(100), seed=1)).mean() < 0.1
    assert (np.diff(first) == np.diff(second)).mean() < 0.1
    assert corpus.training_fingerprint != COUNTING.training_fingerprint
    assert first[:3].tolist() == [2401, 2785, 1809]  # Stored runs resume on these.


@pytest.mark.parametrize(
    "given", [{"model.memory_length": 8}, {"model.architecture": "with_a_running_sum"}, {"data.shuffle": False}]
)
def test_a_model_with_any_state_reads_on_as_does_one_that_is_not_to_shuffle(given):
    assert set(np.diff(starts(ordered(**given), range(100))) % 3200) == {16}


@pytest.mark.parametrize("change", [{"rules": 3}, {"random_windows": True}])
def test_earlier_rules_and_random_windows_keep_their_batches(change):
    corpus = dataclasses.replace(COUNTING, **change)
    assert ordered(corpus).training_fingerprint == corpus.training_fingerprint
    assert starts(ordered(corpus), range(9)).tolist() == starts(corpus, range(9)).tolist()
