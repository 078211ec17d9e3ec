"""Tokenizes a corpus once, on every core, into shards with llm.c's header."""

import dataclasses
import logging
import re
from collections.abc import Callable

import numpy as np
from etils import epath

from relpos_jax import locks, storage
from relpos_jax.data.config import SPLITS, DataConfig
from relpos_jax.data.dataset import refuse_idle_settings, tokenizer_for
from relpos_jax.data.rules import TODAYS_RULES
from relpos_jax.data.shards.files import llm_c_header
from relpos_jax.data.shards.manifest import MANIFEST, Manifest, read_manifest, shard_name
from relpos_jax.data.splitter import Assigned
from relpos_jax.data.text_source import TextSource
from relpos_jax.data.tokenizers import Encoded
from relpos_jax.errors import RelposError

log = logging.getLogger(__name__)

# This matches the files that a call writes, and their drafts, which are hidden.
_OURS = re.compile(rf"\.?(({'|'.join(SPLITS)})_\d{{6,}}\.bin|tokenizer\.json|shards\.json)(\.[0-9a-f]{{32}})?")


def write_shards(config: DataConfig, folder: epath.Path, shard_tokens: int) -> dict[str, int]:
    """Writes each document after a separator, in the split that it has as text. Returns each split's size."""
    if config.task or config.mixture or (found := TODAYS_RULES.find(config)).has_tokens:
        raise RelposError("relpos tokenize takes one corpus of text, in data.source.")
    refuse_idle_settings(config)
    text = TextSource(config, found, TODAYS_RULES.tokenizer(config, tokenizer_for(config)))
    _unfinished_files(folder)  # A folder of other files is refused before it gets a lock.
    folder.mkdir(parents=True, exist_ok=True)
    with locks.lock(folder / ".lock", f"Another job is already writing shards in {folder}.") as check_lock:
        for path in _unfinished_files(folder):
            path.unlink()
        return _write(text, folder, shard_tokens, check_lock)


def _unfinished_files(folder: epath.Path) -> list[epath.Path]:
    """Returns what an unfinished call left, but for its manifest. It refuses a folder with other visible files."""
    paths, manifest = list(folder.iterdir()) if folder.exists() else [], read_manifest(str(folder / MANIFEST))
    visible = [path.name for path in paths if not path.name.startswith(".")]
    if visible and not (manifest and not manifest.is_whole and all(map(_OURS.fullmatch, visible))):
        raise RelposError(f"{folder} is not empty. Give relpos tokenize a new folder.")
    return [path for path in paths if _OURS.fullmatch(path.name) and path.name != MANIFEST]


def _write(text: TextSource, folder: epath.Path, shard_tokens: int, check_lock: Callable[[], None]) -> dict[str, int]:
    def save(name: str, content: str | bytes) -> None:
        check_lock()
        storage.write(folder / name, content)

    def add(document: Assigned, opens: bool, part: Encoded) -> None:
        writers[document.split].add(np.append(separator, part.ids) if opens else part.ids)

    tokenizer = text.tokenizer
    # No document may hold the separator. A tokenizer that has no such token gets the first id that it leaves free.
    separator = min(tokenizer.marks.separators, default=tokenizer.vocab_size)
    dtype = np.dtype("<u2" if max(separator, tokenizer.vocab_size - 1) < 2**16 else "<u4")
    named = "bytes" if tokenizer.definition is None else str(folder / "tokenizer.json")
    digest = storage.digest(tokenizer.definition)
    manifest = Manifest(is_whole=False, separator=separator, tokenizer=named, tokenizer_digest=digest, files={})
    save(MANIFEST, manifest.to_json())
    if tokenizer.definition is not None:
        save("tokenizer.json", tokenizer.definition)

    writers = {split: _Writer(save, split, dtype, shard_tokens) for split in SPLITS}
    how, warnings = text.tokenize(storage.writable_cache_folder("corpora"), add)
    for writer in writers.values():
        writer.flush()
    files = {name: size for writer in writers.values() for name, size in writer.sizes.items()}
    save(MANIFEST, dataclasses.replace(manifest, is_whole=True, files=files).to_json())

    log.info("%s is split %s.", text.name, how)
    for warning in warnings:
        log.warning("%s", warning)
    log.info("To train on the shards, pass --set 'data.source=%s' --set 'data.tokenizer=%s'", folder, named)
    return {name: writer.total for name, writer in writers.items()}


class _Writer:
    """Writes one split's shards. Each is written whole, so one is held in memory."""

    def __init__(self, save: Callable[[str, bytes], None], split: str, dtype: np.dtype, shard_tokens: int) -> None:
        self._save, self._split, self._dtype, self._shard_tokens = save, split, dtype, shard_tokens
        self._held, self.total = bytearray(), 0
        self.sizes: dict[str, int] = {}

    def add(self, ids: np.ndarray) -> None:
        self._held += ids.astype(self._dtype).tobytes()
        self.total += len(ids)
        while len(self._held) >= self._shard_tokens * self._dtype.itemsize:
            self.flush()

    def flush(self) -> None:
        if tokens := min(len(self._held) // self._dtype.itemsize, self._shard_tokens):
            size, name = tokens * self._dtype.itemsize, shard_name(self._split, len(self.sizes))
            self._save(name, content := llm_c_header(self._dtype, tokens) + memoryview(self._held)[:size])
            del self._held[:size]
            self.sizes[name] = len(content)
            log.info("Wrote %s, with %s tokens.", name, f"{tokens:,}")
