import math

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax

import relpos_jax as rp
from relpos_jax.data.split import Split
from relpos_jax.evaluation import context_use, intervals
from relpos_jax.evaluation.metrics import CONTEXT_GAIN, KEY_TOKEN_GAIN, KEY_TOKEN_PERPLEXITY, Missing
from tests.evaluation.test_protocols import corpus_of, measure
from tests.helpers import apply, random_tokens, tiny_model

SPLIT = Split(random_tokens(1, 150)[0], np.array([5, 60, 150]), start_token=10)
SHORT, LONG = 8, 32


def use_of_context(model, variables, **options):
    return measure(model, variables, corpus_of(SPLIT), "context", LONG, short_length=SHORT, **options)


def one_token_at_a_time(model, variables):
    """The short and the long loss of each token that has more than SHORT in its chunk."""
    apply, losses = jax.jit(model.apply), []
    for document in np.split(SPLIT.tokens, SPLIT.ends[:-1]):
        inputs = np.append(SPLIT.start_token, document)
        for t in (t for t in range(len(document)) if t % LONG >= SHORT):
            contexts = [inputs[start : t + 1] for start in (t // 4 * 4 - 4, t // LONG * LONG)]
            logits = [apply(variables, np.pad(x, (0, LONG - len(x)))[None])[0][0, len(x) - 1] for x in contexts]
            losses.append([-log_softmax(np.float64(each))[document[t]] for each in logits])
    return np.transpose(losses)


def test_a_key_token_gains_over_two_nats_and_then_loses_under_two():
    losses = context_use.Compared(short=np.array([4.0, 3.8, 9.0]), long=np.array([1.9, 1.9, 2.1]))
    assert losses.is_key.tolist() == [True, False, False]


def test_the_gains_are_those_of_one_token_at_a_time_at_any_batch_size(monkeypatch):
    monkeypatch.setattr(context_use, "_KEY_LOSS", 15.0)  # A random model predicts nothing well.
    model, variables = tiny_model(rp.RoPE())
    variables = jax.tree.map(lambda x: 4 * x, variables)  # So sharp that some tokens gain over 2 nats.
    short, long = one_token_at_a_time(model, variables)
    is_key = (short - long > 2) & (long < 15)
    assert 0 < is_key.sum() < (short - long > 2).sum()
    for options in ({}, {"batch_size": 3, "devices": 2}):
        means = use_of_context(model, variables, **options).means
        assert means[CONTEXT_GAIN][:2] == (pytest.approx((short - long).mean() / math.log(2), abs=1e-4), len(long))
        gain = (short - long)[is_key].mean() / math.log(2)
        assert means[KEY_TOKEN_GAIN][:2] == (pytest.approx(gain, abs=1e-3), is_key.sum())
        assert means[KEY_TOKEN_PERPLEXITY].value == pytest.approx(math.exp(long[is_key].mean()), rel=1e-3)


@pytest.mark.parametrize(
    ("scheme", "window"), [(rp.RoPE(), 3), (rp.TransformerXL(), 3), (rp.ALiBi(slopes=(99.0, 99.0)), None)]
)
def test_a_model_that_ignores_distant_context_gains_exactly_zero(scheme, window):
    means = use_of_context(*tiny_model(scheme, window=window)).means
    assert means[CONTEXT_GAIN] == (0, 105, 0, 0) and isinstance(means[KEY_TOKEN_GAIN], Missing)


def test_a_model_that_trained_with_memory_streams_on_both_sides():
    model, variables = tiny_model(rp.RoPE(), memory_length=4)

    def streamed(window):
        windowed = tiny_model(rp.RoPE(), window=window)[0]
        for document in np.split(SPLIT.tokens, SPLIT.ends[:-1]):
            logits, _ = apply(windowed, variables, np.append(SPLIT.start_token, document[:-1])[None])
            places = np.arange(len(document))
            yield from -log_softmax(np.float64(logits[0]), -1)[places, document][places % LONG >= SHORT]

    gain = (np.mean([*streamed(SHORT)]) - np.mean([*streamed(LONG)])) / math.log(2)
    assert use_of_context(model, variables).means[CONTEXT_GAIN].value == pytest.approx(gain, abs=1e-4)


def test_the_interval_is_scipys_over_the_means_of_equal_units():
    values = np.random.default_rng(0).normal(size=(12, 7))
    mean = intervals.mean_over(np.arange(12).repeat(7), values.ravel())
    assert (mean.low, mean.high) == pytest.approx(tuple(stats.ttest_1samp(values.mean(1), 0).confidence_interval()))


def test_the_interval_covers_the_truth_when_tokens_go_together_within_uneven_documents():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        documents = np.arange(30).repeat(rng.integers(20, 60, 30))
        values = rng.normal(size=30)[documents] + rng.normal(size=len(documents))
        mean = intervals.mean_over(intervals.independent_units(documents), values)
        covered += mean.low < 0 < mean.high
    assert 0.92 < covered / 400 < 0.98


def test_a_run_may_take_its_key_tokens_from_another_with_the_same_tokenizer(tmp_path, settings, monkeypatch):
    monkeypatch.setattr(context_use, "_KEY_GAIN", 0.0)  # Models this small never reach the real thresholds.
    monkeypatch.setattr(context_use, "_KEY_LOSS", 9.0)
    for name, seed in (("a", 0), ("b", 1)):
        rp.train(tmp_path / name, settings | {"train.seed": seed})
    context = {"eval.protocols": ["context"], "eval.lengths": [8, 32]}

    def key_row(name, **more):
        (row,) = (row for row in rp.evaluate(tmp_path / name, context | more) if row["metric"] == "key_token_gain")
        return row

    own, other, picked = key_row("a"), key_row("b"), key_row("b", **{"eval.key_tokens_from": tmp_path / "a"})
    assert own["tokens"] == picked["tokens"] != other["tokens"] and picked["value"] < other["value"]
    assert own["low"] < own["value"] < own["high"] and "eval.short_length=8" in own["changes"]
    with pytest.raises(rp.RelposError, match="needs a length above"):
        rp.evaluate(tmp_path / "a", context | {"eval.lengths": [8]})
