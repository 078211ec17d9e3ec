"""Finds the documents in token files, once, and keeps what it found in the cache."""

import array
import hashlib
import itertools
import json
import logging
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from relpos_jax import storage
from relpos_jax.data import cached, splitter
from relpos_jax.data.config import SPLITS
from relpos_jax.data.ends import Marks
from relpos_jax.data.shards.files import TokenFiles
from relpos_jax.data.shards.split import Documents, ShardSplit
from relpos_jax.data.split import digest_of_hash
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import RelposError

log = logging.getLogger(__name__)

# A chat has fewer turns than this on average. Separators that are rarer still are accidents, such as <s> in HTML.
_MOST_TURNS = 100


class Index(NamedTuple):
    """Holds each split's documents. `how` is None if they came split, and `copies` are left out of training."""

    documents: dict[str, Documents]
    how: str | None
    copies: int


def find_index(
    name: str, files: dict[str | None, TokenFiles], marks: Marks, fallback: Collection[int], tokenizer: Tokenizer
) -> Index:
    """Returns the index, and gives the files their checksums.

    Args:
        files: The files of each split or, under None, those that are still to be split.
        fallback: The ids that end documents in files that do not use the separators of `marks`. In others they
            end the turns of a chat.
    """

    def make() -> list[np.ndarray]:
        log.info("Indexing %s in %s.", name, storage.cache_folder("shards"))
        documents, how, copies = _make(files, _marks_in_use(files.values(), marks, fallback), tokenizer)
        facts = json.dumps([list(documents), how, copies, max(own.highest_id for own in files.values())])
        return [np.array(facts), *(own.checksums for own in files.values()), *itertools.chain(*documents.values())]

    stamps = [(split, file.path, file.dtype.str, file.stamp) for split, own in files.items() for file in own.files]
    key = [stamps, [sorted(each) for each in (*marks, fallback)], tokenizer.definition]
    arrays = iter(cached.arrays("shards", key, make))
    splits, how, copies, highest_id = json.loads(next(arrays).item())
    for own in files.values():
        own.checksums, own.highest_id = next(arrays), highest_id
    return Index({split: Documents._make(next(arrays) for _ in Documents._fields) for split in splits}, how, copies)


def _marks_in_use(files: Collection[TokenFiles], marks: Marks, fallback: Collection[int]) -> Marks:
    """Picks the marks by the first chunk of each split. A lone separator may only open the files, as a BOS does."""
    heads = [tokens for own in files for *_, tokens in itertools.islice(own.in_chunks(), 1)] if fallback else []
    separators, others = (
        sum(int(np.isin(tokens[1:], list(ids)).sum()) for tokens in heads)
        for ids in (marks.separators, set(fallback) - marks.separators)
    )
    return marks if separators * _MOST_TURNS > others else marks.also_cutting_at(fallback)


def _make(files: dict[str | None, TokenFiles], marks: Marks, tokenizer: Tokenizer) -> Index:
    found = {split: _find_documents(own, marks, tokenizer) for split, own in files.items()}
    documents, how = {split: own for split, own in found.items() if split}, None
    if None in files:
        documents, how = _split(files[None], found[None], tokenizer)
    if "train" not in documents:
        return Index(documents, how, 0)
    held_out = np.concatenate([own.digests for split, own in documents.items() if split != "train"])
    is_a_copy = np.isin(documents["train"].digests, held_out)
    documents["train"] = documents["train"].at(~is_a_copy)
    return Index(documents, how, int(is_a_copy.sum()))


def _find_documents(files: TokenFiles, marks: Marks, tokenizer: Tokenizer) -> Documents:
    """A document may run on from one file into the next, unless an .idx file ends it."""
    starts, lengths, digests, last_tokens = array.array("q"), array.array("q"), array.array("Q"), array.array("I")
    digest = hashlib.sha256()
    for _, parts in itertools.groupby(_chunks(files, marks, tokenizer), key=lambda part: part.document):
        for opens, part, own in marks.cut((part, part.stored) for part in parts):
            if opens:
                digest = hashlib.sha256()
                starts.append(part.position + own.start)
                for each in (lengths, digests, last_tokens):
                    each.append(0)
            digest.update((tokens := part.stored[own].astype(files.dtype, copy=False)).data)
            lengths[-1] += own.stop - own.start
            digests[-1], last_tokens[-1] = digest_of_hash(digest), int(tokens[-1])
    return Documents(*map(np.asarray, (starts, lengths, digests, last_tokens)))


class _Chunk(NamedTuple):
    """Holds tokens as they are stored. `document` counts the ends that .idx files have given so far."""

    document: int
    position: int
    stored: np.ndarray


def _chunks(files: TokenFiles, marks: Marks, tokenizer: Tokenizer) -> Iterator[_Chunk]:
    document, position, ends = 0, 0, np.zeros(0, np.int64)
    for file, at, stored in files.in_chunks():
        is_known = (stored >= 0) & (stored < tokenizer.vocab_size)
        files.highest_id = max(files.highest_id, int(stored.max(where=is_known, initial=0)))
        outside = np.flatnonzero(~is_known)
        for place in outside[~np.isin(stored[outside], list(marks.separators))][:1]:
            advice = "" if file.offset or file.idx else f" If its ids are not {file.dtype.name}, set data.dtype."
            raise RelposError(
                f"{file.path} holds the id {stored[place]} as token {at + place:,}, but the tokenizer "
                f"{tokenizer.name} has {tokenizer.vocab_size:,} ids. "
                f"Name the one that made it in data.tokenizer.{advice}"
            )
        ends = ends if at else file.document_ends()
        for number, tokens in enumerate(np.split(stored, ends[(at < ends) & (ends <= at + len(stored))] - at)):
            document += number > 0
            yield _Chunk(document, position, tokens)
            position += len(tokens)


def _split(files: TokenFiles, documents: Documents, tokenizer: Tokenizer) -> tuple[dict[str, Documents], str]:
    """Splits as text is split: by a hash of each document or, if that leaves a split next to nothing, by length."""
    ranks = documents.digests / 2**64
    numbers = (ranks <= splitter.TEST_RANK).astype(int) + (ranks <= splitter.VALIDATION_RANK)
    by_hash = {split: documents.at(numbers == i) for i, split in enumerate(SPLITS)}
    sizes = {split: int(own.lengths.sum()) for split, own in by_hash.items()}
    if all(sizes.values()) and not splitter.is_lopsided(len(ranks), sizes):
        return by_hash, splitter.BY_HASH

    whole = ShardSplit.of(files, documents, tokenizer)
    cuts, firsts, by_length = [len(whole) * n // 100 for n in (0, 90, 95, 100)], whole.ends - documents.lengths, {}
    for split, low, high in zip(SPLITS, cuts, cuts[1:], strict=False):
        lows, highs = firsts.clip(low, high), whole.ends.clip(low, high)
        own = documents._replace(starts=documents.starts + lows - firsts, lengths=highs - lows).at(highs > lows)
        by_length[split] = own._replace(digests=ShardSplit.of(files, own, tokenizer).digests())
    return by_length, "by tokens, 90 / 5 / 5"
