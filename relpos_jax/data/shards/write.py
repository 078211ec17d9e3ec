"""Tokenizes a corpus once, on every core, into shards with llm.c's header."""

import functools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import joblib
import numpy as np
from etils import epath

from relpos_jax import storage
from relpos_jax.data import prepare
from relpos_jax.data.config import SPLITS, DataConfig
from relpos_jax.data.dataset import tokenizer_for
from relpos_jax.data.shards.files import llm_c_header
from relpos_jax.data.shards.source import FORMAT_VERSION, MANIFEST, find_shards
from relpos_jax.data.sources import find_source
from relpos_jax.data.splitter import Assigned, split_documents
from relpos_jax.data.tokenizers import Encoded, Tokenizer, load_tokenizer, pieces, without_bos
from relpos_jax.errors import RelposError

log = logging.getLogger(__name__)

_BYTES_FOR_A_WORKER = 1 << 20
_OURS = re.compile(rf"({'|'.join(SPLITS)})_\d{{6}}\.bin|tokenizer\.json|shards\.json|\..*")


class _Piece(NamedTuple):
    split: str
    document: str
    continues: bool
    text: bytes


def write_shards(config: DataConfig, folder: epath.Path, shard_tokens: int) -> dict[str, int]:
    """Each document goes after a separator, in the split that it has as text. Returns the tokens in each split."""
    if config.task or config.mixture or find_shards(config):
        raise RelposError("relpos tokenize takes one corpus of text, in data.source.")
    source, tokenizer = find_source(config), tokenizer_for(config).with_start_token(config.prime)
    _clear(folder)

    # Bytes and a trained BPE have no special token, so theirs is the first id that they leave free.
    separator = min(tokenizer.boundaries, default=tokenizer.vocab_size)
    dtype = np.dtype("<u2" if max(separator, tokenizer.vocab_size - 1) < 2**16 else "<u4")
    named = "bytes" if tokenizer.definition is None else str(folder / "tokenizer.json")
    manifest = {"format_version": FORMAT_VERSION, "is_whole": False, "separator": separator, "tokenizer": named}
    manifest["tokenizer_digest"] = storage.digest(tokenizer.definition)
    storage.write(folder / MANIFEST, json.dumps(manifest, indent=2))
    if tokenizer.definition is not None:
        storage.write(folder / "tokenizer.json", tokenizer.definition)

    writers = {split: _Writer(folder, split, dtype, shard_tokens) for split in SPLITS}
    changed_bytes = inner_separators = 0
    read = (each for file in source.files for each in prepare.TODAYS_RULES.read(file, config))
    with split_documents(read, config.source, storage.writable_cache_folder("corpora"), tokenizer) as (splitter, split):
        for piece, encoded in _in_parallel(_pieces(split.documents), tokenizer):
            if encoded.change and not config.allow_changed_text:
                raise prepare.changes_text(tokenizer, f"{piece.document} in {config.source}", encoded.change)
            changed_bytes += encoded.change.bytes if encoded.change else 0
            if not piece.continues:
                (encoded,) = without_bos([encoded], tokenizer.bos)
                writers[piece.split].add(np.array([separator]))
            inner_separators += int(np.isin(encoded.ids, tokenizer.boundaries).sum())
            writers[piece.split].add(encoded.ids)
    if empty := [name for name, writer in writers.items() if not writer.total]:
        raise RelposError(f"data.source: {config.source} is too short: its {empty[0]} split is empty.")
    for writer in writers.values():
        writer.flush()
    storage.write(folder / MANIFEST, json.dumps(manifest | {"is_whole": True}, indent=2))

    log.info("%s is split %s.", config.source, source.split_by or split.how)
    for warning in prepare.warnings_of(splitter, changed_bytes):
        log.warning("%s", warning)
    if inner_separators:
        log.warning("The text spells a start or end token %d times. Each of those ends a document.", inner_separators)
    log.info("To train on them: --set 'data.source=%s' --set 'data.tokenizer=%s'", folder, named)
    return {name: writer.total for name, writer in writers.items()}


def _clear(folder: epath.Path) -> None:
    """Only what an unfinished call left is ever deleted."""
    paths = list(folder.iterdir()) if folder.exists() else []
    is_unfinished = (folder / MANIFEST).exists() and storage.read_json(folder / MANIFEST).get("is_whole") is False
    if paths and not (is_unfinished and all(_OURS.fullmatch(path.name) for path in paths)):
        raise RelposError(f"{folder} is not empty. Give relpos tokenize a new folder.")
    for path in (path for path in paths if path.name != MANIFEST and not path.is_dir()):
        path.unlink()


def _pieces(documents: Iterable[Assigned]) -> Iterator[list[_Piece]]:
    """In lists that are each worth sending to a worker."""
    batch, size = [], 0
    for split, name, chunks in documents:
        for number, text in enumerate(pieces(chunks)):
            batch.append(_Piece(split, name, number > 0, text))
            if (size := size + len(text)) >= _BYTES_FOR_A_WORKER:
                yield batch
                batch, size = [], 0
    yield batch


def _in_parallel(batches: Iterator[list[_Piece]], tokenizer: Tokenizer) -> Iterator[tuple[_Piece, Encoded]]:
    """In order. Processes and not threads, since checking the tokens against the text is Python."""
    jobs = (joblib.delayed(_encode)(tokenizer.name, tokenizer.definition, batch) for batch in batches)
    workers = 1 if tokenizer.definition is None else -1
    for encoded in joblib.Parallel(workers, return_as="generator", batch_size=1)(jobs):
        yield from encoded


_loaded = functools.lru_cache(maxsize=1)(load_tokenizer)


def _encode(name: str, definition: str | None, batch: list[_Piece]) -> list[tuple[_Piece, Encoded]]:
    tokenizer = _loaded(name, definition)
    return [(piece._replace(text=b""), tokenizer.encode_piece(piece.text, piece.continues)) for piece in batch]


class _Writer:
    """One split's shards. Each is written whole, so one is held in memory."""

    def __init__(self, folder: epath.Path, split: str, dtype: np.dtype, shard_tokens: int) -> None:
        self._folder, self._split, self._dtype, self._shard_tokens = folder, split, dtype, shard_tokens
        self._held, self._written, self.total = bytearray(), 0, 0

    def add(self, ids: np.ndarray) -> None:
        self._held += ids.astype(self._dtype).tobytes()
        self.total += len(ids)
        while len(self._held) >= self._shard_tokens * self._dtype.itemsize:
            self.flush()

    def flush(self) -> None:
        if tokens := min(len(self._held) // self._dtype.itemsize, self._shard_tokens):
            size, path = tokens * self._dtype.itemsize, self._folder / f"{self._split}_{self._written:06d}.bin"
            storage.write(path, llm_c_header(self._dtype, tokens) + memoryview(self._held)[:size])
            del self._held[:size]
            self._written += 1
            log.info("Wrote %s, with %s tokens.", path, f"{tokens:,}")
