"""A prepared corpus on disk. For each split it holds, all little-endian:

    <split>.tokens   the documents' token ids, end to end, in the manifest's dtype
    <split>.ends     int64: where each document ends
    <split>.widths   int32: the bytes that each token stands for; empty when tokens are bytes

manifest.json has a fingerprint, which is a SHA-256 of all of these and of the tokenizer. Format 2 adds
how the source was split, any warnings, the first documents' names, and a digest of the manifest itself.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from relpos_jax import storage
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.split import Split
from relpos_jax.data.splitter import Assigned
from relpos_jax.data.text_source import TextSource
from relpos_jax.data.tokenizers import Encoded, Tokenizer
from relpos_jax.errors import DamagedError, printable

FORMAT_VERSION = 2

_NAMES_KEPT = 30


def write(text: TextSource, folder: Path) -> None:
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
    try:
        manifest = storage.read_json(folder / "manifest.json")
        storage.check_version(manifest, FORMAT_VERSION, folder)
        signed = manifest["format_version"] == 1 or manifest.pop("digest", None) == storage.digest(manifest)
        if not signed or manifest.get("fingerprint") != _fingerprint(folder, splits, tokenizer):
            raise DamagedError(f"{folder} fails its checksum.")
    except FileNotFoundError as error:
        raise DamagedError(f"{error.filename} is missing.") from None
    names = manifest.get("names", {})
    return Corpus(
        name,
        manifest["fingerprint"],
        tokenizer,
        {split: _read_split(folder, split, tokenizer, names.get(split, ())) for split in splits},
        how=manifest.get("how", "as the first release did"),
        warnings=tuple(manifest.get("warnings", ())),
    )
