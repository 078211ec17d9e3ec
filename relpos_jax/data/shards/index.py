"""Finds the documents in token files, once, and keeps what it found in the cache.

An index is an .npz file, format 2. It has `manifest`, which is JSON; for each split, the `Documents`' arrays as
`<split>_starts` and so on; and the `checksums` of the files' blocks.
"""

import array
import contextlib
import hashlib
import itertools
import json
import logging
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relpos_jax import locks, storage
from relpos_jax.data import splitter
from relpos_jax.data.config import SPLITS
from relpos_jax.data.ends import Marks
from relpos_jax.data.shards.files import TokenFiles
from relpos_jax.data.shards.split import Documents, ShardSplit
from relpos_jax.data.split import digest_of_hash
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import RelposError

log = logging.getLogger(__name__)

FORMAT_VERSION = 2

# A chat has fewer turns than this on average. Separators that are rarer still are accidents, such as <s> in HTML.
_MOST_TURNS = 100


class Index(NamedTuple):
    """`how` says how the documents were split, unless their files' names did. `copies` are left out of training."""

    documents: dict[str, Documents]
    checksums: np.ndarray
    how: str | None
    copies: int
    highest_id: int


def find_index(
    name: str, files: dict[str | None, TokenFiles], marks: Marks, fallback: Collection[int], tokenizer: Tokenizer
) -> Index:
    """Returns the index, and gives the files their checksums.

    Args:
        files: Those of each split or, under None, those that are still to be split.
        fallback: The ids that end documents in files that do not use the separators of `marks`. In others they
            end the turns of a chat.
    """
    stamps = [(split, file.path, file.dtype.str, file.stamp) for split, own in files.items() for file in own.files]
    code = storage.digest_of_files([*Path(__file__).parent.glob("*.py"), *Path(__file__).parents[1].glob("*.py")])
    ids = [sorted(each) for each in (*marks, fallback)]
    recipe = [FORMAT_VERSION, stamps, ids, storage.digest(tokenizer.definition), code]
    file_name = storage.digest(recipe)[:20] + ".npz"
    if not (index := _read(storage.cache_folder("shards") / file_name)):
        path = storage.writable_cache_folder("shards") / file_name
        with locks.lock(f"{path}.lock"):
            if not (index := _read(path)):
                log.info("Indexing %s in %s", name, path)
                _write(path, index := _make(files, _marks_in_use(files.values(), marks, fallback), tokenizer))
    cuts = np.cumsum([len(own.checksums) for own in files.values()])
    for own, checksums in zip(files.values(), np.split(index.checksums, cuts), strict=False):
        own.checksums, own.highest_id = checksums, index.highest_id
    return index


def _marks_in_use(files: Collection[TokenFiles], marks: Marks, fallback: Collection[int]) -> Marks:
    """Goes by the first chunk of each split. One separator alone may only open the files, as a BOS does."""
    heads = [tokens for own in files for *_, tokens in itertools.islice(own.in_chunks(), 1)] if fallback else []
    separators, others = (
        sum(int(np.isin(tokens[1:], list(ids)).sum()) for tokens in heads)
        for ids in (marks.separators, set(fallback) - marks.separators)
    )
    return marks if separators * _MOST_TURNS > others else marks.also_cutting_at(fallback)


def _read(path: Path) -> Index | None:
    """A zip file has a checksum for each array, so a damaged index is made again."""
    with contextlib.suppress(OSError, zipfile.BadZipFile, ValueError, KeyError, EOFError), np.load(path) as arrays:
        manifest = json.loads(str(arrays["manifest"]))
        documents = {
            split: Documents(*(arrays[f"{split}_{part}"] for part in Documents._fields)) for split in manifest["splits"]
        }
        return Index(documents, arrays["checksums"], manifest["how"], manifest["copies"], manifest["highest_id"])
    return None


def _write(path: Path, index: Index) -> None:
    manifest = {
        "format_version": FORMAT_VERSION,
        "splits": [*index.documents],
        "how": index.how,
        "copies": index.copies,
        "highest_id": index.highest_id,
    }
    arrays = {f"{split}_{part}": x for split, own in index.documents.items() for part, x in own._asdict().items()}
    np.savez(path, allow_pickle=False, manifest=json.dumps(manifest), checksums=index.checksums, **arrays)


def _make(files: dict[str | None, TokenFiles], marks: Marks, tokenizer: Tokenizer) -> Index:
    found = {split: _find_documents(own, marks, tokenizer) for split, own in files.items()}
    checksums = np.concatenate([own.checksums for own in files.values()])
    highest_id = max(own.highest_id for own in files.values())
    documents, how = {split: own for split, own in found.items() if split}, None
    if None in files:
        documents, how = _split(files[None], found[None], tokenizer)
    if "train" not in documents:
        return Index(documents, checksums, how, 0, highest_id)
    held_out = np.concatenate([own.digests for split, own in documents.items() if split != "train"])
    is_a_copy = np.isin(documents["train"].digests, held_out)
    documents["train"] = documents["train"].at(~is_a_copy)
    return Index(documents, checksums, how, int(is_a_copy.sum()), highest_id)


def _find_documents(files: TokenFiles, marks: Marks, tokenizer: Tokenizer) -> Documents:
    """A document may run on from one file into the next, unless an .idx file ends it."""
    starts, lengths, digests, last_tokens = array.array("q"), array.array("q"), array.array("Q"), array.array("I")
    digest = hashlib.sha256()
    for _, parts in itertools.groupby(_parts(files, marks, tokenizer), key=lambda part: part.document):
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


class _Part(NamedTuple):
    """Tokens as they are stored. `document` counts the ends that .idx files have given so far."""

    document: int
    position: int
    stored: np.ndarray


def _parts(files: TokenFiles, marks: Marks, tokenizer: Tokenizer) -> Iterator[_Part]:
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
            yield _Part(document, position, tokens)
            position += len(tokens)


def _split(files: TokenFiles, documents: Documents, tokenizer: Tokenizer) -> tuple[dict[str, Documents], str]:
    """As text is: by a hash of each document or, where that would leave a split next to nothing, by length."""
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
        by_length[split] = own._replace(digests=ShardSplit.of(files, own, tokenizer).computed_digests())
    return by_length, "by tokens, 90 / 5 / 5"
