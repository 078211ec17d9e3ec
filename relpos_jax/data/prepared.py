"""Prepares a corpus of text once, as files in the cache that can be memory-mapped. All are little-endian:

    <split>.tokens   the documents' token ids, end to end, in the manifest's dtype
    <split>.ends     int64: where each document ends
    <split>.widths   int32: the bytes that each token stands for; empty when tokens are bytes

manifest.json has a fingerprint, which is a SHA-256 of all of these and of the tokenizer. Format 2 adds
how the source was split, any warnings, the first documents' names, and a digest of the manifest itself.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from relpos_jax import storage
from relpos_jax.data import cached
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.split import Split
from relpos_jax.data.splitter import Assigned
from relpos_jax.data.text_source import TextSource
from relpos_jax.data.tokenizers import Encoded, Tokenizer
from relpos_jax.errors import DamagedError, RelposError, printable

log = logging.getLogger(__name__)

FORMAT_VERSION = 2

_NAMES_KEPT = 30


def prepare(text: TextSource) -> Corpus:
    """Returns the corpus, which is prepared now unless it is in the cache, whole, and its files are unchanged."""

    def make(folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        _check_room(text, folder.parent)
        log.info("Preparing %s in %s.", text.name, folder)
        folder.mkdir()
        try:
            _write(text, folder)
        except BaseException:
            shutil.rmtree(folder)
            raise

    read = functools.partial(open_corpus, text.name, splits=text.splits, tokenizer=text.tokenizer)
    corpus = cached.read_or_make("corpora", _key(text), read, make)
    if text.config.prime is not None:  # It is in no file, but changes every score.
        corpus = dataclasses.replace(corpus, fingerprint=storage.digest([corpus.fingerprint, text.config.prime]))
    files = {file.name: [stat.st_size, stat.st_mtime_ns] for file, stat in text.stats.items()}
    return dataclasses.replace(corpus, how=printable(". ".join([corpus.how, *text.found.notes])), files=files)


def _key(text: TextSource) -> str:
    """Each version of the rules keeps the key that it had, so that a corpus that it prepared is found."""
    config, tokenizer, version = text.config, text.tokenizer, text.rules.version
    stamps = [(x.location, x.name, x.split, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for x, s in text.stats.items()]
    recipe: list[object] = [stamps, config.encoding, config.text_field, tokenizer.definition]
    if version > 1:
        recipe += [FORMAT_VERSION, config.allow_changed_text, text.found.split_by]
    if version > 2:
        recipe += [version, tokenizer.bos, sorted(tokenizer.marks.edges), cached.digest_of_the_code()]
    return storage.digest(recipe)[:20]


def _check_room(text: TextSource, folder: Path) -> None:
    needed = sum(stat.st_size for stat in text.stats.values()) * (2 if text.tokenizer.definition is None else 4)
    if needed > (free := shutil.disk_usage(folder).free):
        raise RelposError(
            f"Preparing {text.name} needs {needed / 1e9:.1f} GB in {folder}, which has "
            f"{free / 1e9:.1f} GB free. Set RELPOS_CACHE to a folder on a larger disk."
        )


def _write(text: TextSource, folder: Path) -> None:
    files, dtype = _file_names(text.splits), text.tokenizer.dtype
    counts = dict.fromkeys(text.splits, 0)
    names: dict[str, list[str]] = {split: [] for split in text.splits}

    def end_a_document(split: str) -> None:
        if counts[split]:
            out[f"{split}.ends"].write(counts[split].to_bytes(8, "little"))

    def add(document: Assigned, opens: bool, part: Encoded) -> None:
        split = document.split
        if opens:
            end_a_document(split)
            if len(names[split]) < _NAMES_KEPT:
                names[split].append(printable(document.name))
        counts[split] += len(part.ids)
        out[f"{split}.tokens"].write(part.ids.astype(dtype).tobytes())
        if part.widths is not None:
            out[f"{split}.widths"].write(part.widths.astype("<i4").tobytes())

    with contextlib.ExitStack() as stack:
        out = {name: stack.enter_context((folder / name).open("wb")) for name in files}
        how, warnings = text.tokenize(folder, add)
        for split in text.splits:
            end_a_document(split)

    manifest = {"format_version": FORMAT_VERSION, "fingerprint": _fingerprint(folder, text.splits, text.tokenizer)}
    manifest |= {"dtype": dtype.str, "sizes": {name: (folder / name).stat().st_size for name in files}}
    manifest |= {"how": how, "warnings": warnings, "names": names}
    signed = manifest | {"digest": storage.digest(manifest)}
    storage.write(storage.resolve(folder / "manifest.json"), json.dumps(signed, indent=2))


def _file_names(splits: Iterable[str]) -> list[str]:
    return [f"{split}.{part}" for split in splits for part in ("tokens", "ends", "widths")]


def _fingerprint(folder: Path, splits: Iterable[str], tokenizer: Tokenizer) -> str:
    digest = hashlib.sha256((tokenizer.definition or "").encode())
    for name in _file_names(splits):
        with (folder / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _read_split(folder: Path, split: str, tokenizer: Tokenizer, names: Iterable[str]) -> Split:
    def mapped(part: str, dtype: np.dtype | str) -> np.ndarray:
        return np.asarray(np.memmap(folder / f"{split}.{part}", dtype, "r"))

    widths = None if tokenizer.definition is None else mapped("widths", "<i4")
    return Split(mapped("tokens", tokenizer.dtype), mapped("ends", "<i8"), tokenizer.start_token, widths, tuple(names))


def open_corpus(name: str, folder: Path, splits: Iterable[str], tokenizer: Tokenizer) -> Corpus:
    """Reads every byte first, and raises `DamagedError` if any is not as it was written."""
    manifest = storage.read_json(folder / "manifest.json")  # It is written last.
    storage.check_version(manifest, FORMAT_VERSION, folder)
    is_signed = manifest["format_version"] == 1 or manifest.pop("digest", None) == storage.digest(manifest)
    is_all_there = all((folder / each).exists() for each in _file_names(splits))
    if not (is_signed and is_all_there and manifest.get("fingerprint") == _fingerprint(folder, splits, tokenizer)):
        raise DamagedError(f"The prepared copy of {name} in {folder} fails its checksum.")
    names = manifest.get("names", {})
    return Corpus(
        name,
        manifest["fingerprint"],
        tokenizer,
        {split: _read_split(folder, split, tokenizer, names.get(split, ())) for split in splits},
        how=manifest.get("how", "as the first release did"),
        warnings=tuple(manifest.get("warnings", ())),
    )
