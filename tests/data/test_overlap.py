"""Trained text is left out of a score. The corpora here are made in memory."""

import dataclasses
import json
import textwrap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relpos_jax import storage
from relpos_jax.data import overlap, passages, trained_on
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.mixture import Ingredient, Mixture
from relpos_jax.data.split import Split
from relpos_jax.data.tokenizers import Tokenizer, load_tokenizer
from relpos_jax.runs.history import History
from tests.data.tokenizer_shapes import SHAPES


def words(count, seed, letters="abcdefghijklmnopqrstuvwxyz"):
    return " ".join(map("".join, np.random.default_rng(seed).choice(list(letters), (count, 5))))


def corpus(train=("unused",), test=("unused",), name="text", tokenizer=None):
    tokenizer = tokenizer or Tokenizer()

    def split(texts):
        ids = [tokenizer.plain_ids(text, add_special_tokens=False) for text in texts]
        return Split(np.concatenate(ids).astype(np.uint16), np.cumsum([len(each) for each in ids]), 0)

    fingerprint = storage.digest([train, test, tokenizer.definition])
    return Corpus(name, fingerprint, tokenizer, {"train": split(train), "test": split(test)})


def history_of(*corpora, at_hand=True):
    records = [each.trained_on for each in corpora]
    return History(tuple(each if at_hand else dataclasses.replace(each, open=lambda: None) for each in records))


def texts_of(split):
    return [
        bytes(split.tokens[end - n : end].tolist()).decode()
        for end, n in zip(split.ends, split.document_lengths(), strict=True)
    ]


def scored(train, test, at_hand=True):
    """Returns the documents that are left of `test`. The two are different corpora, so either may be gone."""
    history = history_of(corpus(train=train), at_hand=at_hand)
    return [text.strip() for text in texts_of(history.left_out_of(corpus(test=test)).checked("test").split)]


LONG, SHORT, FRESH = words(300, 0), words(10, 1), words(40, 2)


def with_every_tenth_word_changed(text):
    return " ".join("-" if i % 10 == 9 else word for i, word in enumerate(text.split()))


@pytest.mark.parametrize(
    "copy",
    [
        f"Posted on the 2nd of May by somebody who had read it elsewhere. {LONG}",
        LONG[-240:],
        LONG[500:560],
        textwrap.fill(LONG, 70).upper(),
        with_every_tenth_word_changed(LONG),
        LONG * 3,
        f"2024. {SHORT}",
        "Yes.",
    ],
    ids=["prefix", "excerpt", "short excerpt", "rewrapped", "edited", "repeated", "short record", "tiny record"],
)
def test_a_near_copy_is_left_out(copy):
    assert scored([LONG, SHORT, "Yes."], [FRESH, copy, "Yes, it is."]) == [FRESH, "Yes, it is."]


@pytest.mark.parametrize(("size", "step"), [(300, 60), (90, 18)])
def test_records_that_overlap_are_left_out_in_whatever_order_they_are_stored(size, step):
    windows = [LONG[at : at + size] for at in range(0, len(LONG) - size, step)]
    train = [str(each) for each in np.random.default_rng(0).permutation(windows) if each not in windows[3::7]]
    assert scored(train, windows[3::7]) == []


def test_only_the_trained_part_of_a_long_document_is_cut_out_and_the_share_is_stated():
    before, after = words(500, 3) + " 1", "2 " + words(400, 4)
    own = corpus([LONG], [FRESH, f"{before} {LONG[600:900]}{after}", LONG])
    checked = history_of(own).left_out_of(own).checked("test")
    assert texts_of(checked.split) == [FRESH, f"{before} ", after]
    assert checked.share_trained_on == pytest.approx((300 + len(LONG)) / len(own.splits["test"]))
    assert checked.note == (
        "1 of the 3 documents were trained on, and are left out. "
        "Passages of 1 of the 3 documents were trained on, and are cut out. In all, 27.1% of the text is left out."
    )


def test_the_little_that_is_left_of_a_long_copy_is_left_out_too():
    assert scored([LONG], [f"{LONG} {FRESH}"]) == []


@pytest.mark.parametrize("header", [LONG, words(20, 5)], ids=["licence", "template"])
@pytest.mark.parametrize("body", [3, 60])
def test_what_stands_beside_boilerplate_is_scored(header, body):
    bodies = [f"{chr(ord('a') + i)} {words(body, 10 + i)}" for i in range(20)]
    documents = [f"{header} {each}" for each in bodies]
    assert scored(documents[:15], documents[15:]) == (bodies if header == LONG else documents)[15:]


def test_text_that_shares_only_stock_phrases_is_scored_whole():
    phrases, rng = [words(2, seed) for seed in range(12)], np.random.default_rng(0)
    documents = [" ".join(rng.choice(phrases, 20)) for _ in range(330)]
    assert scored(documents[:300], documents[300:]) == documents[300:]


@settings(max_examples=25)
@given(seed=st.integers(0, 999), cells=st.sampled_from([2**22, 500, 40]), at_hand=st.booleans())
def test_no_long_match_is_scored_wherever_the_blocks_end_and_however_large_the_texts_are(seed, cells, at_hand):
    rng = np.random.default_rng(seed)
    train = [words(rng.integers(150, 300), [seed, i], "abcdefgh") for i in range(3)]
    excerpts = [text[at : at + 400] for text in train for at in rng.integers(0, 500, 2)]
    fresh = [words(rng.integers(1, 200), [seed, i], "stuvwxyz") for i in range(7)]
    test = [fresh[0], *(a + b + a[::-1] for a, b in zip(fresh[1:], excerpts, strict=True))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passages, "_TOKENS_IN_A_READ", 3 * 211)
        patch.setattr(passages, "_TOKENS_IN_A_BLOCK", 211)
        patch.setattr(overlap, "_MOST_CELLS", cells * 10)
        patch.setattr(trained_on, "_PASSAGES_SAMPLED", 100)
        left = scored(train, [*test, f"{cells}"], at_hand)
    assert left[0] == fresh[0] and not set("abcdefgh") & set("".join(left))
    assert len("".join(left)) > sum(2 * max(len(each) - 400, 0) for each in fresh[1:])


@pytest.mark.parametrize("at_hand", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_text_is_found_under_another_tokenizer(shape, at_hand):
    text = f"{LONG[:100]} café 日本 {LONG[100:200]}"
    tokenizer = load_tokenizer(shape, json.dumps(SHAPES[shape]))
    history = history_of(corpus([text], tokenizer=tokenizer), at_hand=at_hand)
    assert history.has_texts([text, FRESH]) == [True, False]


def test_a_named_corpus_keeps_its_split_beside_its_own_training_text_alone():
    named, other = corpus([LONG], [LONG, FRESH, words(50, 3)], name="enwik8"), corpus([FRESH])
    checked = history_of(named).left_out_of(named).checked("test")
    assert checked.split is named.splits["test"] and checked.note is None
    assert checked.share_trained_on == len(LONG) / len(checked.split)
    assert texts_of(history_of(named, other).left_out_of(named).checked("test").split) == [LONG, words(50, 3)]


def test_the_share_is_unknown_for_a_model_whose_training_text_is():
    own = corpus([LONG], [FRESH])
    assert history_of(own).left_out_of(own).checked("test").share_trained_on == 0
    assert History(unknown=("gpt2",)).left_out_of(own).checked("test").share_trained_on is None


def test_a_mixture_reads_each_training_text_once_and_a_second_job_reads_none(monkeypatch):
    sources = [corpus([words(50, [7, i])], [words(50, [7, (i + 1) % 5]), FRESH]) for i in range(5)]
    mixture, history, read = Mixture(tuple(Ingredient("", 0.2, each) for each in sources)), history_of(*sources), []
    add = overlap._Sightings.add
    monkeypatch.setattr(overlap._Sightings, "add", lambda self, text: read.append(add(self, text)))
    for _ in range(2):
        checked = history.left_out_of(mixture)
        assert [texts_of(part.corpus.checked("test").split) for part in checked.parts] == [[FRESH]] * 5
    assert len(read) == 5 and checked.training_fingerprint == mixture.training_fingerprint


def test_a_problem_was_trained_on_if_most_of_its_own_text_was():
    problems = [f"{LONG} {words(15, [8, i])}" for i in range(8)]
    history = history_of(corpus([*problems[:4], SHORT, "2 + 2 = 4"]))
    asked = [*problems[3:], SHORT[:-6], "2+2=4", "2+2=5", ""]
    assert history.has_texts(asked) == [True, False, False, False, False, True, True, False, False]


def test_the_hashes_in_stored_records_stay_the_same():
    record = corpus(["A short one.", "0123456789" * 12 + "abcdefgh"]).trained_on
    assert record.passages.tolist() == [4453305977482242529, 14957945061878194163]
