"""Each source of a mixture gets its share of the training tokens."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relpos_jax as rp
from relpos_jax.config import parse
from relpos_jax.config.resolve import resolve
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.mixture import STEPS_IN_A_CYCLE, Ingredient, Mixture
from relpos_jax.data.split import Split
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.runs.metrics_log import read_metrics
from tests.data.files import write_documents
from tests.jobs import losses
from tests.programs import keep_programs  # noqa: F401


def counting(number, size, shuffles):
    """Its tokens count up from 10,000 times its number, in documents of 20. As in `open_dataset`, two can shuffle."""
    split = Split(np.arange(size) + 10_000 * number, np.append(np.arange(20, size, 20), size), start_token=-1)
    return Corpus(str(number), str(number), Tokenizer(), {"train": split}, shuffles=shuffles and len(split.ends) > 1)


@settings(max_examples=40)
@given(
    shares=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    batch_size=st.integers(1, 6),
    length=st.integers(4, 9),
    shuffles=st.booleans(),
    seed=st.integers(0, 9),
)
def test_each_source_has_its_share_and_is_read_once_through_in_order(shares, batch_size, length, shuffles, seed):
    steps, rows = 5 * STEPS_IN_A_CYCLE, np.arange(batch_size)
    sizes = [round(steps * batch_size * length * share / sum(shares)) for share in shares]
    mixture = Mixture(
        tuple(Ingredient("", x / sum(shares), counting(i, sizes[i], shuffles)) for i, x in enumerate(shares))
    )
    batches = [mixture.training_batch(seed, step, rows, batch_size, length) for step in range(steps)]
    inputs, targets, ids, _ = (np.hstack(each) for each in zip(*batches, strict=True))

    for i, size in enumerate(sizes):  # One epoch, but for rounding.
        own = targets[targets // 10_000 == i]
        assert abs(len(own) - size) <= 5 and len(set(own)) >= size - 5 - batch_size
    assert (inputs == np.where(targets % 20 == 0, -1, targets - 1)).all()
    assert (np.diff(targets)[np.diff(ids) == 0] == 1).all()  # Memory never joins what was not together.
    alone = mixture.training_batch(seed, 11, rows[-1:], batch_size, length)
    np.testing.assert_equal(tuple(alone), tuple(x[-1:] for x in batches[11]))


@settings(max_examples=40)
@given(
    shares=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    batch_size=st.integers(1, 6),
    length=st.integers(4, 9),
    seed=st.integers(0, 9),
)
def test_shuffled_windows_hold_each_token_of_each_source_once_an_epoch(shares, batch_size, length, seed):
    steps, rows = 5 * STEPS_IN_A_CYCLE, np.arange(batch_size)
    edges = np.round(np.cumsum([0, *shares]) / sum(shares) * batch_size * length * STEPS_IN_A_CYCLE)
    sizes = 5 * np.diff(edges).astype(int)
    parts = tuple(Ingredient("", x / sum(shares), counting(i, sizes[i], True)) for i, x in enumerate(shares))
    dataset = (Mixture(parts) if len(parts) > 1 else parts[0].corpus).in_shuffled_windows()
    for first in (0, steps):
        batches = [dataset.training_batch(seed, first + step, rows, batch_size, length) for step in range(steps)]
        inputs, targets, ids, _ = map(np.stack, zip(*batches, strict=True))
        assert sorted(targets.flat) == [token for part in parts for token in part.corpus.splits["train"].tokens]
        assert (inputs == np.where(targets % 20 == 0, -1, targets - 1)).all()
        assert (np.diff(targets)[np.diff(ids) == 0] == 1).all()
    alone = dataset.training_batch(seed, steps + 11, rows[-1:], batch_size, length)
    np.testing.assert_equal(tuple(alone), tuple(x[-1:] for x in batches[11]))


@settings(max_examples=60)
@given(
    shares=st.lists(st.integers(1, 30), min_size=2, max_size=3),
    steps=st.integers(1, 20),
    batch_size=st.integers(1, 3),
    segments=st.integers(1, 2),
    memory=st.sampled_from([0, 5, 40, 200]),
)
def test_the_most_keys_are_those_that_a_query_has_in_the_real_batches(shares, steps, batch_size, segments, memory):
    """The first source is one long document, and the others' have one token each."""
    ends = [np.array([10**6]), *[np.arange(1, 1001)] * (len(shares) - 1)]
    splits = [Split(np.zeros(each[-1], np.uint8), each, 0) for each in ends]
    corpora = [Corpus(str(i), str(i), Tokenizer(), {"train": split}) for i, split in enumerate(splits)]
    mixture = Mixture(tuple(Ingredient("", x / sum(shares), each) for x, each in zip(shares, corpora, strict=True)))
    mixture, length, rows = mixture if memory else mixture.in_shuffled_windows(), 8 * segments, np.arange(batch_size)
    ids = np.hstack([mixture.training_batch(0, step, rows, batch_size, length).document_ids for step in range(steps)])

    places = np.arange(ids.shape[1])
    opened = np.maximum.accumulate(np.where(np.diff(ids, prepend=-1) != 0, places, 0), axis=1)
    keys = places + 1 - np.maximum(opened, places // 8 * 8 - memory)
    assert mixture.most_keys(steps, batch_size, length, 8, memory) == keys.max()


@pytest.fixture
def mixed(tmp_path, settings):
    del settings["data.source"]
    shares = {write_documents(tmp_path / "a.jsonl"): 3, write_documents(tmp_path / "b.jsonl", seed=1, words=9): 1}
    return settings | {"data.mixture": shares, "train.validate_every": 6}


def test_each_source_is_validated_and_scored_on_its_own(tmp_path, mixed):
    rp.train(tmp_path / "run", mixed)
    *_, last = read_metrics(tmp_path / "run/metrics.jsonl")
    a, b = (last[f"validation_loss/{name}.jsonl"] for name in "ab")
    assert a != b and last["validation_loss"] == pytest.approx(0.75 * a + 0.25 * b)
    rows = rp.evaluate(tmp_path / "run")[::2]
    assert rows == [rp.evaluate(tmp_path / "run", {"eval.source": source})[0] for source in mixed["data.mixture"]]
    with pytest.raises(rp.RelposError, match="or shares"):
        rp.train(tmp_path / "run", {"data.mixture": dict.fromkeys(mixed["data.mixture"], 1)})


def test_what_one_source_trains_on_is_not_scored_in_another_and_moving_one_changes_no_batch(tmp_path, mixed):
    a, b = mixed["data.mixture"]
    (books := tmp_path / "books").mkdir()
    (books / "train.jsonl").write_text(b.read_text())
    for name in ("validation", "test"):
        write_documents(books / f"{name}.jsonl", 9, seed=len(name))
    rp.train(tmp_path / "run", mixed | {"data.mixture": {a: 1, b: 1, books: 2}})
    values = {row["changes"].rpartition("/")[2]: row["value"] for row in rp.evaluate(tmp_path / "run")[::2]}
    assert values["a.jsonl"] and values["books"] and values["b.jsonl"] is None
    rp.train(tmp_path / "moved", mixed | {"data.mixture": {shutil.move(a, tmp_path / "z.jsonl"): 2, b: 2, books: 4}})
    assert losses(tmp_path / "moved") == losses(tmp_path / "run")


@pytest.mark.jobs
def test_a_study_compares_a_mixture_with_one_source_from_a_base_model(tmp_path, mixed):
    rp.train(tmp_path / "base", mixed | {"data.tokenizer": "bpe:270"})
    a, _ = shares = mixed.pop("data.mixture")
    variants = {"one": {}, "both": {"data.mixture": shares}}
    study = {"init_from": tmp_path / "base", "data.source": a, "study.variants": variants, "train.segment_length": 16}
    rows = rp.run_study(tmp_path / "study", mixed | study | {"study.learning_rates": [1e-3, 1e-2], "eval.lengths": [4]})
    one, on_a, on_b = rows[::2]
    assert [row["variant"] for row in rows[::2]] == ["one", "both on a.jsonl", "both on b.jsonl"]
    assert one["corpus"] == on_a["corpus"] != on_b["corpus"] and one["run"] != on_a["run"] == on_b["run"]
    assert rp.run_study(tmp_path / "study", tmp_path / "study/rerun.json") == rows


def test_a_table_means_the_same_in_a_file_a_flag_and_python(tmp_path):
    table = '{"books/" = 3, "code.jsonl" = 1}'
    (tmp_path / "a.toml").write_text(f"[data]\nmixture = {table}")
    given = [(tmp_path / "a.toml", []), ({"data.source": "x"}, [f"data.mixture={table}"])]
    given.append(({"data": {"mixture": {"code.jsonl": 1, "books/": 3.0}}}, []))
    configs = [resolve(parse.read(*each), None) for each in given]
    configs.append(resolve(json.loads(json.dumps(configs[0].to_settings())), None))
    assert {each.data.mixture for each in configs} == {(("books/", 3), ("code.jsonl", 1))}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data.mixture": {"a": 0}}, "the share of a must be above 0"),
        ({"data.mixture": {}}, "must be a table of sources and shares"),
        ({"data.mixture": {"task:copy": 1}}, "and no task"),
        ({"data.mixture": {"a": 1}, "data.source": "b"}, "takes the place of source"),
        ({"data.mixture.a": 1}, "as one table"),
    ],
)
def test_a_mistake_is_refused(given, message):
    with pytest.raises(rp.RelposError, match=message):
        resolve(parse.read(given), None)
