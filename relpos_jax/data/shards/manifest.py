"""Reads shards.json, which `relpos tokenize` leaves beside its shards. Format 2 adds `files`."""

import dataclasses
import json
import posixpath
from collections.abc import Iterable

from relpos_jax import options, storage
from relpos_jax.data.config import SPLITS
from relpos_jax.data.shards.files import file_system, sizes_in
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import DamagedError, RelposError

MANIFEST, FORMAT_VERSION = "shards.json", 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    """Says how a folder of shards was written.

    Attributes:
        separator: The id that stands before each document.
        tokenizer: What to set `data.tokenizer` to.
        files: Each shard's size in bytes, by its name.
    """

    format_version: int = FORMAT_VERSION
    is_whole: bool
    separator: options.Natural
    tokenizer: str
    tokenizer_digest: str
    files: dict[str, int]

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2)


def shard_name(split: str, number: int) -> str:
    return f"{split}_{number:06d}.bin"


def read_manifest(path: str) -> Manifest | None:
    if not file_system(path).exists(path):
        return None
    try:
        stored = dict(json.loads(file_system(path).cat_file(path)))
    except (ValueError, TypeError) as error:
        raise DamagedError(f"{path} is damaged: {error}") from None
    storage.check_version(stored, FORMAT_VERSION, path)
    try:
        return options.build(Manifest, stored | ({"files": {}} if stored["format_version"] == 1 else {}))
    except RelposError as error:
        raise DamagedError(f"{path} is damaged: {error}") from None


def manifests_beside(paths: Iterable[str], tokenizer: Tokenizer) -> dict[str, Manifest]:
    """Returns the manifests by folder. It refuses shards that are unfinished, or of another tokenizer."""
    folders = dict.fromkeys(map(posixpath.dirname, paths))
    found = {folder: each for folder in folders if (each := read_manifest(posixpath.join(folder, MANIFEST)))}
    for folder, manifest in found.items():
        if not manifest.is_whole:
            raise RelposError(f"The shards in {folder} are unfinished. Run relpos tokenize again.")
        if manifest.tokenizer_digest != storage.digest(tokenizer.definition):
            raise RelposError(
                f"The shards in {folder} are not of the tokenizer {tokenizer.name}. "
                f"Set data.tokenizer = {manifest.tokenizer}."
            )
    return found


def check_all_there(folder: str, manifest: Manifest) -> None:
    """Refuses a folder that lacks a shard. Format 1 lists none, but each split had a first one."""
    sizes = sizes_in(folder)
    for name in manifest.files or [shard_name(split, 0) for split in SPLITS]:
        if name not in sizes or sizes[name] != manifest.files.get(name, sizes[name]):
            fault = "has another size than it had" if name in sizes else "is missing"
            raise RelposError(f"{folder}/{name}, which relpos tokenize wrote, {fault}. Copy it again.")
