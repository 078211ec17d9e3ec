import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import relpos_jax as rp
from relpos_jax.config.schema import EvalConfig, RunConfig, TrainConfig
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.split import Split
from relpos_jax.data.tasks import Task
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.distributed import MeshConfig, make_mesh
from relpos_jax.evaluation import intervals, programs, protocols
from relpos_jax.evaluation.metrics import BITS_PER_BYTE, EXACT_MATCH, PERPLEXITY, Missing
from relpos_jax.evaluation.probe import flat_from, probe
from relpos_jax.evaluation.run import make_evaluator
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.legacy import THIRD_RULES
from tests.helpers import apply, assert_close, random_tokens, tiny_model

PROTOCOLS = ["chunked", "sliding", "memory"]
SPLIT = Split(random_tokens(1, 103)[0], np.array([1, 30, 36, 103]), start_token=10)


def corpus_of(split):
    return Corpus("", "", Tokenizer(), {"test": split, "validation": split})


def measure(model, variables, dataset, protocol, length, /, devices=1, **options):
    scorer = Scorer(model, variables["params"], make_mesh(MeshConfig(data=devices), None, 1))
    config = RunConfig(model=model.config, train=TrainConfig(segment_length=4), eval=EvalConfig(**options))
    return make_evaluator(config, dataset).measure(scorer, protocol, length)


def nats(score):
    return score.loss * score.tokens


def note_calls(monkeypatch):
    calls, losses = [], programs.losses

    def noted(model, mesh, segment_length, params, state, batch, window):
        calls.append((model.config, mesh, batch.inputs.shape))
        return losses(model, mesh, segment_length, params, state, batch, window)

    monkeypatch.setattr(programs, "losses", noted)
    return calls


def one_token_at_a_time(variables, protocol):
    """Each token's loss from its own pass, over just the context that the protocol allows it."""
    apply, losses = jax.jit(tiny_model(rp.TransformerXL(), window=8)[0].apply), []
    for document in np.split(SPLIT.tokens, SPLIT.ends[:-1]):
        inputs = np.append(SPLIT.start_token, document)
        for t, target in enumerate(document):
            start = {"chunked": t // 8 * 8, "sliding": max(t // 4 * 4 - 4, 0), "memory": 0}[protocol]
            context = np.pad(inputs[start : t + 1], (0, 103 - (t + 1 - start)))
            losses.append(-log_softmax(np.array(apply(variables, context[None])[0])[0, t - start])[target])
    return np.array(losses, np.float64)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_token_is_scored_once_at_any_batch_size(protocol):
    model, variables = tiny_model(rp.TransformerXL(), memory_length=3)
    expected = one_token_at_a_time(variables, protocol).sum()
    for batch_size, devices in ((None, 1), (1, 1), (4, 4), (7, 1)):
        score = measure(model, variables, corpus_of(SPLIT), protocol, 8, devices, batch_size=batch_size)
        assert score.tokens == 103 and nats(score) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("sinks", [0, 2, 5])
def test_rows_that_share_one_long_document_add_no_cold_starts(monkeypatch, sinks):
    monkeypatch.setattr("relpos_jax.evaluation.batching.TOKENS_PER_CALL", 200)
    (model, variables), tokens = tiny_model(rp.ALiBi(), window=8, sinks=sinks), random_tokens(1, 1001)
    logits, _ = jax.jit(model.apply)(variables, tokens[:, :-1])
    expected = -log_softmax(np.float64(logits[0]), -1)[np.arange(1000), tokens[0, 1:]].sum()
    corpus = corpus_of(Split(tokens[0, 1:], np.array([1000]), tokens[0, 0]))
    assert nats(measure(model, variables, corpus, "memory", 8, batch_size=7)) == pytest.approx(expected, abs=2e-3)


def test_streams_warm_up_for_the_one_more_token_that_a_shifted_key_reads():
    (model, variables), tokens = tiny_model(rp.ALiBi(), window=3, key_shift=True), random_tokens(1, 801)
    logits, _ = jax.jit(model.apply)(variables, tokens[:, :-1])
    split = Split(tokens[0, 1:], np.array([800]), tokens[0, 0])
    scorer = Scorer(model, variables["params"], make_mesh(MeshConfig(data=1), None, 1))
    found = protocols.in_order(protocols.score_memory(scorer, split, 3, 1, batch_size=16), split)
    assert_close(found, -log_softmax(np.float64(logits[0]), -1)[np.arange(800), tokens[0, 1:]], 1e-5)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_text_that_fills_one_row_leaves_no_core_to_score_padding(monkeypatch, protocol):
    model, variables = tiny_model(rp.ALiBi())
    corpus, calls = corpus_of(Split(SPLIT.tokens[:16], np.array([16]), start_token=10)), note_calls(monkeypatch)
    alone, on_four = (measure(model, variables, corpus, protocol, 16, devices) for devices in (1, 4))
    assert on_four.loss == alone.loss and {(mesh.size, lanes) for _, mesh, (lanes, _) in calls} == {(1, 1)}


def test_loss_by_position_is_the_loss_at_each_place_in_a_chunk():
    model, variables = tiny_model(rp.TransformerXL(), memory_length=3)
    places = np.concatenate([np.arange(n) % 8 for n in np.diff(SPLIT.ends, prepend=0)])
    score = measure(model, variables, corpus_of(SPLIT), "chunked", 8, batch_size=7)
    assert_close(score.by_position.nats, np.bincount(places, one_token_at_a_time(variables, "chunked")))
    assert (score.by_position.counts == np.bincount(places)).all()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_uniform_model_scores_8_bits_per_byte(protocol):
    model, variables = tiny_model(rp.ALiBi(), vocab_size=256)
    split = Split(np.frombuffer("é—a".encode(), np.uint8), np.array([6]), 10)
    score = measure(model, jax.tree.map(np.zeros_like, variables), corpus_of(split), protocol, 4)
    assert nats(score) / np.log(2) == pytest.approx(48)
    assert {metric: mean.value for metric, mean in score.means.items()} == pytest.approx(
        {BITS_PER_BYTE: 8, PERPLEXITY: 256}
    )


def test_sums_hold_past_2_to_the_31_tokens():
    size = 2**31 + 2**20
    split, some = Split(np.broadcast_to(np.uint8(0), size), np.array([size]), 10), np.arange(size - 8, size)
    assert protocols.places(split, some, 8).tolist() == list(range(8))
    assert intervals.units_of(some * 0, 1, some, size).tolist() == [19] * 8

    tenths = np.full(2**20, 0.1, np.float32)  # A sum in float32 would be 1% out.
    sums = intervals.add_up([protocols.Losses(np.arange(2**20), tenths)], split.head(2**20), 1, 1)
    assert sums.by_position.counts.dtype == np.int64
    assert [sums.nats.sum(), *sums.by_position.nats] == pytest.approx([0.1 * 2**20] * 2, rel=1e-7)


def test_a_length_out_of_reach_has_no_value_and_says_why():
    gap = measure(*tiny_model(rp.Learned(max_length=64)), corpus_of(SPLIT), "chunked", 8)
    assert gap == Missing("It needs 8 positions, and the scheme has trained 4.")


@pytest.mark.parametrize("protocol", ["chunked", "memory"])
def test_exact_match_needs_every_token_of_the_answer(protocol):
    model, variables = tiny_model(rp.NoPositions(), vocab_size=256, num_layers=1, memory_length=4)
    variables["params"]["logit_bias"][ord("7")] = 100  # It always answers 7.
    recall = THIRD_RULES.task(Task("recall", 4))  # Its answer is one digit, with no end token.
    answers = np.array([each.targets[each.scored] for each in recall.held_out("test", 3, 50)])
    score = measure(model, variables, recall, protocol, 3, problems=50, batch_size=7)
    assert score.means[EXACT_MATCH].value == (answers == ord("7")).mean() > 0
    assert measure(model, variables, Task("recall", 4), protocol, 3, problems=50).means[EXACT_MATCH].value == 0


def test_the_probe_recovers_alibis_slopes():
    model, variables = tiny_model(rp.ALiBi(slopes=(0.5, 0.25), clamp_len=3), num_layers=1)
    found = probe(model.config, variables["params"], corpus_of(SPLIT), 6)
    assert_close(np.array(found["bias"]), -np.outer([0.5, 0.25], [0, 1, 2, 3, 3, 3]))
    assert flat_from(model.config, reach=500) == 3


@pytest.mark.parametrize("window", [None, 16])
def test_a_bias_that_is_only_cut_off_by_the_window_or_the_length_is_not_flat(window):
    assert flat_from(rp.ModelConfig(scheme=rp.ALiBi(), window=window), reach=(window or 5000) - 1) is None


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_each_tokens_reach_is_the_furthest_key_that_its_protocol_and_window_allow(protocol, window):
    places = np.concatenate([np.arange(n) for n in SPLIT.document_lengths()])
    starts = {"chunked": places // 8 * 8, "sliding": np.maximum(places // 4 * 4 - 4, 0), "memory": 0}[protocol]
    expected = np.minimum(places - starts, (window or 8) - 1)
    score = measure(*tiny_model(rp.ALiBi(), window=window, num_layers=1), corpus_of(SPLIT), protocol, 8)
    assert score.by_reach.tolist() == np.bincount(expected).tolist()
    assert (score.longest_distance, score.share_past(4)) == (expected.max(), pytest.approx((expected >= 4).mean()))


def test_a_task_streams_through_a_cache_unless_it_is_given_a_memory():
    model, variables = tiny_model(rp.Shaw(left=3, right=0), vocab_size=256)
    whole, streamed = (
        measure(model, variables, Task("copy", 4), each, 10, problems=8) for each in ("chunked", "memory")
    )
    assert streamed.loss == pytest.approx(whole.loss, abs=1e-5) and streamed.longest_distance == 21

    model, variables = tiny_model(rp.Shaw(left=3, right=0), vocab_size=256, memory_length=4)
    limited = measure(model, variables, Task("copy", 4), "memory", 10, problems=8, model={"memory_length": 4})
    assert limited.longest_distance == 7


SCALINGS = {
    "dynamic": {"factor": 4},
    "longrope": {"factor": 4, "short_factor": [1, 1], "long_factor": [3, 7]},
}


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("kind", SCALINGS)
def test_a_scaling_follows_each_documents_own_length_whatever_is_scored_beside_it(kind, protocol):
    model, variables = tiny_model(
        rp.RoPE(scaling={"type": kind, "original_max_position_embeddings": 8, **SCALINGS[kind]})
    )
    expected = 0
    for document in np.split(SPLIT.tokens, SPLIT.ends[:-1]):
        logits, _ = apply(model, variables, np.append(SPLIT.start_token, document[:-1])[None])
        expected -= log_softmax(np.float64(logits[0]), -1)[np.arange(len(document)), document].sum()
    assert nats(measure(model, variables, corpus_of(SPLIT), protocol, 67)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_work_follows_the_tokens_when_one_document_is_far_longer_than_the_rest(monkeypatch, protocol):
    model, variables = tiny_model(rp.ALiBi(), num_layers=1, backend="reference")  # It skips no pair.
    ends = np.cumsum([*np.random.default_rng(0).integers(10, 30, 500), 1024])
    split, calls = Split(random_tokens(1, ends[-1])[0], ends, start_token=10), note_calls(monkeypatch)
    together = nats(measure(model, variables, corpus_of(split), protocol, 1024))
    pairs = [lanes * width * (config.memory_length or width) for config, _, (lanes, width) in calls]
    assert sum(pairs) < 3 * (500 * 30**2 + 1024**2)
    starts = split.ends - split.document_lengths()
    short, long = (corpus_of(split.keep(starts[part], split.ends[part])) for part in (slice(500), slice(500, None)))
    apart = nats(measure(model, variables, short, "chunked", 29)) + nats(
        measure(model, variables, long, "chunked", 1024)
    )
    assert together == pytest.approx(apart, rel=1e-6)


class ByPlace(rp.Scheme):
    def bias_keys(self, context):
        return rp.KeyBias.of(jax.numpy.sin(context.positions)[..., None] * np.arange(context.num_heads))


def test_streams_keep_true_positions_however_many_share_a_document():
    (model, variables), tokens = tiny_model(ByPlace(), window=3, num_layers=1), random_tokens(1, 301)
    logits, _ = jax.jit(model.apply)(variables, tokens[:, :-1])
    split = Split(tokens[0, 1:], np.array([300]), tokens[0, 0])
    scorer = Scorer(model, variables["params"], make_mesh(MeshConfig(data=1), None, 1))
    found = protocols.in_order(protocols.score_memory(scorer, split, 3, 4, batch_size=4), split)
    assert_close(found, -log_softmax(np.float64(logits[0]), -1)[np.arange(300), tokens[0, 1:]], 1e-5)
