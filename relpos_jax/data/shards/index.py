"""Finds the documents in token files, once, and keeps what it found in the cache.

An index is an .npz file, format 1. It has `manifest`, which is JSON; for each split, the `Documents`' arrays as
`<split>_starts` and so on; and `passages`, the sample of the training split that a `TrainedOn` holds.
"""

import array
import contextlib
import hashlib
import json
import logging
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relpos_jax import locks, storage
from relpos_jax.data import splitter
from relpos_jax.data.config import SPLITS
from relpos_jax.data.shards.files import TokenFiles
from relpos_jax.data.shards.split import Documents, ShardSplit
from relpos_jax.data.split import digest_of_hash
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.data.trained_on import sample_passages
from relpos_jax.errors import RelposError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Index(NamedTuple):
    """`how` says how the documents were split, unless their files' names did. `copies` are left out of training."""

    documents: dict[str, Documents]
    passages: np.ndarray
    how: str | None
    copies: int


def find_index(
    name: str, files: dict[str | None, TokenFiles], separators: Collection[int], tokenizer: Tokenizer
) -> Index:
    """`files` are those of each split or, under None, those that are still to be split."""
    stamps = [(split, file.path, file.stamp) for split, own in files.items() for file in own.files]
    code = storage.digest_of_files([*Path(__file__).parent.glob("*.py"), *Path(__file__).parents[1].glob("[st]*.py")])
    recipe = [FORMAT_VERSION, stamps, sorted(separators), tokenizer.vocab_size, tokenizer.definition is None, code]
    file_name = storage.digest(recipe)[:20] + ".npz"
    if index := _read(storage.cache_folder("shards") / file_name):
        return index
    path = storage.writable_cache_folder("shards") / file_name
    with locks.lock(f"{path}.lock"):
        if not (index := _read(path)):
            log.info("Indexing %s in %s", name, path)
            _write(path, index := _make(files, separators, tokenizer))
    return index


def _read(path: Path) -> Index | None:
    """A zip file has a checksum for each array, so a damaged index is made again."""
    with contextlib.suppress(OSError, zipfile.BadZipFile, ValueError, KeyError, EOFError), np.load(path) as arrays:
        manifest = json.loads(str(arrays["manifest"]))
        documents = {
            split: Documents(*(arrays[f"{split}_{part}"] for part in Documents._fields)) for split in manifest["splits"]
        }
        return Index(documents, arrays["passages"], manifest["how"], manifest["copies"])
    return None


def _write(path: Path, index: Index) -> None:
    manifest = {
        "format_version": FORMAT_VERSION,
        "splits": [*index.documents],
        "how": index.how,
        "copies": index.copies,
    }
    arrays = {f"{split}_{part}": x for split, own in index.documents.items() for part, x in own._asdict().items()}
    np.savez(path, allow_pickle=False, manifest=json.dumps(manifest), passages=index.passages, **arrays)


def _make(files: dict[str | None, TokenFiles], separators: Collection[int], tokenizer: Tokenizer) -> Index:
    found = {split: _find_documents(own, separators, tokenizer) for split, own in files.items()}
    documents, how = {split: own for split, own in found.items() if split}, None
    if None in files:
        documents, how = _split(files[None], found[None], tokenizer)
    if "train" not in documents:
        return Index(documents, np.zeros(0, np.uint64), how, 0)
    held_out = np.concatenate([own.digests for split, own in documents.items() if split != "train"])
    is_a_copy = np.isin(documents["train"].digests, held_out)
    documents["train"] = documents["train"].at(~is_a_copy)
    train = ShardSplit.of(files.get("train") or files[None], documents["train"], tokenizer)
    return Index(documents, sample_passages(train), how, int(is_a_copy.sum()))


def _find_documents(files: TokenFiles, separators: Collection[int], tokenizer: Tokenizer) -> Documents:
    """A document may run on from one file into the next."""
    starts, lengths, digests = array.array("q"), array.array("q"), array.array("Q")
    start, position, digest = 0, 0, hashlib.sha256()

    def end_at(end: int) -> None:
        nonlocal start, digest
        if end > start:
            starts.append(start)
            lengths.append(end - start)
            digests.append(digest_of_hash(digest))
        start, digest = end + 1, hashlib.sha256()

    for file, at, stored in files.in_chunks():
        separates = np.logical_or.reduce([np.zeros(len(stored), bool), *(stored == each for each in separators)])
        for place in np.flatnonzero(~separates & ((stored < 0) | (stored >= tokenizer.vocab_size)))[:1]:
            raise RelposError(
                f"{file.path} holds the id {stored[place]} as token {at + place:,}, but the tokenizer "
                f"{tokenizer.name} has {tokenizer.vocab_size:,} ids. Name the one that made it in data.tokenizer."
            )
        tokens, after = stored.astype(files.dtype, copy=False), 0
        for cut in np.flatnonzero(separates).tolist():
            digest.update(tokens[after:cut].data)
            end_at(position + cut)
            after = cut + 1
        digest.update(tokens[after:].data)
        position += len(tokens)
    end_at(position)
    return Documents(*map(np.asarray, (starts, lengths, digests)))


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
        own = Documents(documents.starts + lows - firsts, highs - lows, documents.digests).at(highs > lows)
        by_length[split] = own._replace(digests=ShardSplit.of(files, own, tokenizer).computed_digests())
    return by_length, "by tokens, 90 / 5 / 5"
