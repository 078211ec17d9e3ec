"""Encodes each distinct word only once, for a tokenizer whose definition shows that no token can span two words.

GPT-2's pattern, which most byte-level tokenizers share, never matches from a visible character into the white space
after it, and never looks back. So a text that is cut at all such places gets the same tokens, word by word.
"""

import itertools
import operator
import re
import sys
from typing import Any

import numpy as np

from relpos_jax.data.tokenizer_files import Json

_MOST_WORDS_KEPT, _LONGEST_WORD_KEPT = 1 << 20, 64
_NOT_IN_UTF8 = b"\xff"


def keeps_words_apart(definition: Json, vocab_size: int) -> bool:
    """Accepts only the parts that are known to. Any other tokenizer gets its text whole."""
    first = definition.get("pre_tokenizer") or {}
    steps = [each for each in first.get("pretokenizers", [first]) if each.get("type") != "Digits"]
    by_the_pattern = [(x.get("type"), x.get("add_prefix_space"), x.get("use_regex", True)) for x in steps]
    may_span = (
        each.get("lstrip") or each.get("rstrip") or each.get("single_word") or re.search(r"\S\s", each["content"])
        for each in definition.get("added_tokens", ())
    )
    is_plain = definition.get("normalizer") in (None, {"type": "NFC"}) and not definition["model"].get("dropout")
    ids_fit_in_characters = vocab_size <= sys.maxunicode
    return by_the_pattern == [("ByteLevel", False, True)] and is_plain and not any(may_span) and ids_fit_in_characters


class Words:
    """Remembers the ids of the words that it has met. Several threads may use it.

    A word's ids are kept as the characters of a string, since Python joins nothing else as fast.
    """

    def __init__(self, library: Any, widths: np.ndarray) -> None:
        self._library, self._widths = library, widths.tolist()
        self._known: dict[bytes, str] = {}

    def encode(self, text: bytes) -> np.ndarray | None:
        """Returns the ids of some UTF-8, or None unless they spell it, each with its usual number of bytes."""
        words = _cut_into_words(text)
        found: list[Any] = list(map(self._known.get, words))
        places = list(itertools.compress(itertools.count(), map(operator.not_, found)))
        if (new := self._learn(list({words[i] for i in places}))) is None:
            return None
        for i in places:
            found[i] = new[words[i]]
        return np.frombuffer("".join(found).encode("utf-32-le", "surrogatepass"), "<u4").astype(np.int64)

    def _learn(self, words: list[bytes]) -> dict[bytes, str] | None:
        texts = [word.decode() for word in words]
        encoded = [each.ids for each in self._library.encode_batch_fast(texts, add_special_tokens=False)]
        is_spelt = self._library.decode_batch(encoded, skip_special_tokens=False) == texts
        if not is_spelt or [sum(map(self._widths.__getitem__, ids)) for ids in encoded] != list(map(len, words)):
            return None
        new = {word: "".join(map(chr, ids)) for word, ids in zip(words, encoded, strict=True)}
        if len(self._known) > _MOST_WORDS_KEPT:
            self._known.clear()
        self._known.update({word: ids for word, ids in new.items() if len(word) <= _LONGEST_WORD_KEPT})
        return new


def _cut_into_words(text: bytes) -> list[bytes]:
    """Cuts before each space or newline that follows a visible ASCII character. A regular expression is slower."""
    codes = np.frombuffer(text, np.uint8)
    before, after = codes[:-1], codes[1:]
    is_cut = (before >= ord("!")) & (before <= ord("~")) & ((after == ord(" ")) | (after == ord("\n")))
    return np.insert(codes, np.flatnonzero(is_cut) + 1, ord(_NOT_IN_UTF8)).tobytes().split(_NOT_IN_UTF8)
