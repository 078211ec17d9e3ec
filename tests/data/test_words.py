"""Encoding by words, and in processes, gives the library's own tokens."""

import json

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import tokenizers

from relpos_jax.data import on_every_core, words
from relpos_jax.data.splitter import Assigned
from relpos_jax.data.tokenizer_files import byte_level_bpe
from relpos_jax.data.tokenizers import load_tokenizer
from tests.data.tokenizer_shapes import SHAPES

PARTS = ["a", "cat", "'s", "'", "1", "23", ".", " ", "  ", "\n", "\r\n", "\t", "\xa0", "\x1c", "é", "東", "<s>", "\x85"]
texts = st.lists(st.sampled_from(PARTS), min_size=1, max_size=30).map("".join)


def added(content, **flags):
    usual = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": 9000, "content": content} | usual | flags


@pytest.fixture(scope="module")
def greedy():
    """Its merges were learned with no pattern, so they would cross any cut that the pattern does not make too."""
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.pre_tokenizer = by_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=by_bytes.alphabet(), show_progress=False)
    library.train_from_iterator([a + b for a in PARTS for b in PARTS] * 2, trainer)
    model = json.loads(library.to_str())["model"]
    return json.loads(byte_level_bpe(model["vocab"], model["merges"]))


@pytest.mark.parametrize("like", ["GPT-2", "Pythia", "SmolLM2"])
def test_any_text_gets_the_tokens_and_bytes_that_it_gets_whole(greedy, like):
    digits = {"type": "Digits", "individual_digits": True}
    changes = {
        "GPT-2": {"added_tokens": [added("<s>", special=True)]},
        "Pythia": {"normalizer": {"type": "NFC"}, "added_tokens": [added("  ", normalized=True)]},
        "SmolLM2": {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [digits, greedy["pre_tokenizer"]]}},
    }
    by_words, whole = (load_tokenizer(like, json.dumps(greedy | changes[like])) for _ in range(2))
    assert by_words._words.encode(b"a cat's\n") is not None
    whole._words = None

    @hypothesis.settings(max_examples=300)
    @hypothesis.given(texts, st.booleans())
    def agree(text, continues):
        np.testing.assert_equal(*(each.encode_piece(text.encode(), continues) for each in (by_words, whole)))

    agree()


def test_a_character_that_the_tokenizer_changes_is_still_noticed(greedy):
    tokenizer = load_tokenizer("own", json.dumps(greedy | {"normalizer": {"type": "NFC"}}))
    assert [tokenizer.encode_piece("a \u2126".encode(), False).change for _ in range(2)] == [(3, "\u2126")] * 2


def test_only_a_tokenizer_that_is_known_to_keep_words_apart_goes_by_words(greedy):
    assert [name for name, each in SHAPES.items() if words.keeps_words_apart(each, 300)] == ["byte level"]
    spanning = [{"added_tokens": [each]} for each in (added("a cat"), added("<s>", rstrip=True))]
    spanning += [{"normalizer": {"type": "Strip"}}, {"pre_tokenizer": greedy["pre_tokenizer"] | {"use_regex": False}}]
    assert not any(words.keeps_words_apart(greedy | each, 900) for each in spanning)


@pytest.mark.jobs
@pytest.mark.parametrize("shape", ["byte level", "prepend"])
def test_processes_give_what_one_thread_does(monkeypatch, shape):
    monkeypatch.setattr(on_every_core, "_BYTES_AT_A_TIME", 100)
    tokenizer = load_tokenizer(shape, json.dumps(SHAPES[shape]))
    documents = [Assigned("train", str(n), [b"a cat sat " * n], True) for n in (1, 9000, 5, 70)]
    found = [(each.name, list(parts)) for each, parts in on_every_core.encode_documents(documents, tokenizer, 2**40)]
    np.testing.assert_equal(found, [(each.name, list(tokenizer.encode(each.chunks))) for each in documents])
