"""A prepared corpus on disk. For each split it holds, all little-endian:

    <split>.tokens   the documents' token ids, end to end, in the manifest's dtype
    <split>.ends     int64: where each document ends
    <split>.widths   int32: the bytes that each token stands for; empty when tokens are bytes

manifest.json has a fingerprint, which is a SHA-256 of all of these and of the tokenizer. Format 2 adds
how the source was split, any warnings, the first documents' names, and a digest of the manifest itself.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import numpy as np

from relpos_jax import storage
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.split import Split
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import DamagedError

FORMAT_VERSION = 2


class Manifest(TypedDict):
    format_version: int
    fingerprint: str
    dtype: str
    sizes: dict[str, int]
    how: NotRequired[str]
    warnings: NotRequired[list[str]]
    names: NotRequired[dict[str, list[str]]]
    digest: NotRequired[str]


def file_names(splits: Iterable[str]) -> list[str]:
    return [f"{split}.{part}" for split in splits for part in ("tokens", "ends", "widths")]


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")


def fingerprint(folder: Path, names: Iterable[str], tokenizer: Tokenizer) -> str:
    digest = hashlib.sha256((tokenizer.definition or "").encode())
    for name in names:
        with (folder / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    signed = {**manifest, "digest": storage.digest(manifest)}
    storage.write(storage.resolve(folder / "manifest.json"), json.dumps(signed, indent=2))


def _read_split(folder: Path, split: str, tokenizer: Tokenizer, names: Iterable[str] = ()) -> Split:
    def mapped(part: str, dtype: np.dtype | str) -> np.ndarray:
        return np.asarray(np.memmap(folder / f"{split}.{part}", dtype, "r"))

    widths = None if tokenizer.definition is None else mapped("widths", "<i4")
    return Split(
        mapped("tokens", token_dtype(tokenizer)), mapped("ends", "<i8"), tokenizer.start_token, widths, tuple(names)
    )


def open_corpus(name: str, folder: Path, splits: Iterable[str], tokenizer: Tokenizer) -> Corpus:
    """Reads every byte first, and raises `DamagedError` if any is not as it was written."""
    try:
        manifest = cast(Manifest, storage.read_json(folder / "manifest.json"))
        storage.check_version(manifest, FORMAT_VERSION, folder)
        signed = manifest["format_version"] == 1 or manifest.pop("digest", None) == storage.digest(manifest)
        if not signed or manifest.get("fingerprint") != fingerprint(folder, file_names(splits), tokenizer):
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
