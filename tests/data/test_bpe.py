"""`data.tokenizer = "bpe:N"` trains on the training split alone, and a run keeps the result."""

import json
import shutil

import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax import storage
from relpos_jax.data.config import DataConfig
from tests.data.files import load, write
from tests.programs import keep_programs  # noqa: F401


def words(seed, letters="abcdé"):
    rng = np.random.default_rng(seed)
    return " ".join("".join(rng.choice(list(letters), rng.integers(1, 6))) for _ in range(600))


def named(folder, held_out):
    return write(folder, {"train.txt": words(0), "validation.txt": held_out + "1", "test.txt": held_out + "2"})


def test_it_has_its_size_and_learns_nothing_from_held_out_text(tmp_path):
    one, other = (load(named(tmp_path / x, words(1, x)), tokenizer="bpe:300") for x in ("xyz", "abc"))
    assert one.tokenizer.vocab_size == 300 and one.tokenizer.definition == other.tokenizer.definition
    test = one.splits["test"]
    assert one.tokenizer.decode(test.tokens.tolist()) == words(1, "xyz") + "2" and test.count_bytes() == len(test)
    assert len(one.splits["train"]) < 0.6 * one.splits["train"].count_bytes()


def test_one_file_gives_it_only_its_first_nine_tenths(tmp_path):
    text = words(0) * 9 + words(1, "xyz")[:1500]
    corpus = load(write(tmp_path, {"a.txt": text}) / "a.txt", tokenizer="bpe:400")
    assert not any(set("xyz") & set(a + b) for a, b in json.loads(corpus.tokenizer.definition)["model"]["merges"])
    assert sum(split.count_bytes() for split in corpus.splits.values()) == len(text.encode())


def test_it_is_the_same_when_trained_again_even_if_the_cached_one_was_altered(tmp_path):
    first = load(named(tmp_path, words(2)), tokenizer="bpe:333")
    for path in storage.cache_folder("tokenizers").glob("*.npz"):
        stored = path.read_bytes()
        assert b'"!":0' in stored
        path.write_bytes(stored.replace(b'"!":0', b'"!":1'))
    assert load(tmp_path, tokenizer="bpe:333").fingerprint == first.fingerprint
    shutil.rmtree(storage.cache_folder("tokenizers"))
    assert load(tmp_path, tokenizer="bpe:333").fingerprint == first.fingerprint


def test_a_run_keeps_it_for_resuming_other_text_generation_and_tuning(tmp_path, settings):
    source = named(tmp_path / "texts", words(3))
    rp.train(tmp_path / "run", settings | {"data.source": source, "data.tokenizer": "bpe:270", "train.steps": 1})
    kept = (tmp_path / "run/tokenizer.json").read_text()
    write(source, {"train-more.txt": words(4, "xyz")})
    run = rp.train(tmp_path / "run", {"train.steps": 2})
    assert run.model.config.vocab_size == 270 and run.decode(run.encode("abé cd")[1:]) == "abé cd"
    (other := tmp_path / "other.txt").write_text(words(5, "xyz"))
    assert rp.evaluate(tmp_path / "run", {"eval.source": other})[0]["tokens"] == other.stat().st_size

    tuning = settings | {"init_from": tmp_path / "run", "train.steps": 1}
    rp.train(tmp_path / "tuned", tuning)
    assert (tmp_path / "tuned/tokenizer.json").read_text() == kept == (tmp_path / "run/tokenizer.json").read_text()
    with pytest.raises(rp.RelposError, match="for its own tokenizer"):
        rp.train(tmp_path / "wrong", tuning | {"data.tokenizer": "bpe:270"})
    with pytest.raises(rp.RelposError, match="holds a run with"):
        rp.train(tmp_path / "run", {"data.tokenizer": "bpe:265"})


@pytest.mark.parametrize("name", ["bpe:", "bpe:255", "bpe:1k", "bpe:-300", "bpe:99999999"])
def test_a_size_that_cannot_be_is_refused(name):
    with pytest.raises(rp.RelposError, match="bpe:N with N from 256"):
        DataConfig(tokenizer=name)
