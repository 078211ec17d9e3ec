"""Prepares a corpus once, in bounded memory, as files that can be memory-mapped.

A prepared folder, format 1, holds for each split, all little-endian:

    <split>.tokens   the documents' token ids, end to end, in the manifest's dtype
    <split>.ends     int64: where each document ends
    <split>.widths   int32: the bytes that each token stands for; empty when tokens are bytes

and manifest.json, whose fingerprint is a SHA-256 of all of these and of the tokenizer.
"""

import contextlib
import hashlib
import json
import logging
import shutil
import tempfile
from pathlib import Path

import numpy as np

from relpos_jax import storage
from relpos_jax.data.config import DataConfig
from relpos_jax.data.sources import SPLITS, File, find_files, read_documents
from relpos_jax.data.spool import Spool
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import RelposError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_PARTS = [f"{split}.{part}" for split in SPLITS for part in ("tokens", "ends", "widths")]


def prepare(config: DataConfig, tokenizer: Tokenizer) -> Path:
    """The prepared folder for this source, made now unless its files are unchanged since the last time."""
    files = find_files(config.source)
    stats = [(str(file.path.absolute()), file.name, file.split, file.path.stat()) for file in files]
    stamps = [(*names, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for *names, stat in stats]
    recipe = json.dumps([stamps, config.encoding, config.text_field, tokenizer.definition])
    folder = storage.cache_folder("corpora") / hashlib.sha256(recipe.encode()).hexdigest()[:20]
    with storage.lock(f"{folder}.lock"):
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            _check_room(config, folder.parent, sum(stat.st_size for *_, stat in stats), tokenizer)
            log.info("Preparing %s in %s", config.source, folder)
            folder.mkdir()
            try:
                _write(folder, files, config, tokenizer)
            except BaseException:
                shutil.rmtree(folder)
                raise
    return folder


def _is_whole(folder: Path) -> bool:
    if not (folder / "manifest.json").exists():
        return False
    manifest = storage.read_json(folder / "manifest.json")
    storage.check_version(manifest, FORMAT_VERSION, folder)
    return all((folder / n).exists() and (folder / n).stat().st_size == size for n, size in manifest["sizes"].items())


def _check_room(config: DataConfig, cache: Path, size: int, tokenizer: Tokenizer) -> None:
    needed, free = size * (2 if tokenizer.definition is None else 4), shutil.disk_usage(cache).free
    if needed > free:
        raise RelposError(
            f"Preparing {config.source} needs {needed / 1e9:.1f} GB in {cache}, which has {free / 1e9:.1f} GB free. "
            "Set RELPOS_CACHE to a folder on a larger disk."
        )


def _write(folder: Path, files: list[File], config: DataConfig, tokenizer: Tokenizer) -> None:
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")
    counts = dict.fromkeys(SPLITS, 0)
    with contextlib.ExitStack() as stack:
        text, index = (stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(2))
        spool = Spool(text, index, read_documents(files, config))
        if spool.size == 0:
            raise RelposError(f"data.source: {config.source} is empty.")
        out = {name: stack.enter_context((folder / name).open("wb")) for name in _PARTS}
        for split, chunks in spool.deal(whole_characters=tokenizer.definition is not None):
            for ids, widths in tokenizer.encode(chunks):
                counts[split] += len(ids)
                out[f"{split}.tokens"].write(ids.astype(dtype).tobytes())
                if widths is not None:
                    out[f"{split}.widths"].write(widths.astype("<i4").tobytes())
            out[f"{split}.ends"].write(counts[split].to_bytes(8, "little"))
    if empty := [split for split in SPLITS if counts[split] == 0]:
        raise RelposError(f"data.source: {config.source} is too short: its {empty[0]} split is empty.")
    fingerprint = hashlib.sha256((tokenizer.definition or "").encode())
    for name in _PARTS:
        with (folder / name).open("rb") as file:
            fingerprint.update(hashlib.file_digest(file, "sha256").digest())
    manifest = {
        "format_version": FORMAT_VERSION,
        "fingerprint": fingerprint.hexdigest(),
        "dtype": dtype.str,
        "sizes": {name: (folder / name).stat().st_size for name in _PARTS},
    }
    storage.write(storage.resolve(folder / "manifest.json"), json.dumps(manifest, indent=2))
