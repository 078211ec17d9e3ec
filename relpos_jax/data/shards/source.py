"""Opens a source of token files as a corpus."""

import glob
import hashlib
import json
import posixpath
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from relpos_jax import storage
from relpos_jax.data.config import SPLITS, DataConfig, SplitFiles
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.listing import Listed, list_files
from relpos_jax.data.naming import read_names, without_notes
from relpos_jax.data.prepared import token_dtype
from relpos_jax.data.shards.files import SUFFIXES, TokenFiles, file_system, open_file
from relpos_jax.data.shards.index import find_index
from relpos_jax.data.shards.split import ShardSplit
from relpos_jax.data.sources import NAMED
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import RelposError, printable

# What `relpos tokenize` leaves beside its shards: format_version, is_whole, separator, and a digest of the tokenizer.
MANIFEST, FORMAT_VERSION = "shards.json", 1


class Shard(NamedTuple):
    """`name` counts from the source's folder."""

    path: str
    name: str
    split: str | None = None


def find_shards(config: DataConfig, whole: bool = False, only: Collection[str] | None = None) -> list[Shard]:
    """None, if the source is text. The arguments are those of `find_source`."""
    if config.source in NAMED or config.task or config.encoding == "raw":
        return []
    if isinstance(config.splits, SplitFiles):
        every = _named_outright(config.source, config.splits)
    else:
        every = _list(config.source)
    every = [each for each in every if only is None or each.name in only]
    shards = [each for each in every if each.name.lower().endswith(SUFFIXES)]
    if shards and config.splits is None and not whole:
        splits = read_names(config.source, _as_listed(shards), needs_a_test=False)
        shards = [each._replace(split=splits.get(each.name)) for each in shards]

    # nanoGPT keeps train.bin and val.bin beside the text and the script that made them.
    others = {file.names[0] for file in without_notes(_as_listed(every))} - {each.name for each in shards}
    others -= {MANIFEST, "tokenizer.json"}
    if shards and others and (config.splits is not None or not _are_named_for_splits(config.source, shards)):
        raise RelposError(
            f"data.source: {config.source} has both token files, such as {shards[0].name}, and others, such as "
            f"{min(others)}. Name one kind with a glob."
        )
    return [each._replace(split="all") for each in shards] if whole else shards


def _are_named_for_splits(source: str, shards: list[Shard]) -> bool:
    return bool(read_names(source, _as_listed(shards), needs_a_test=False))


def _as_listed(shards: list[Shard]) -> list[Listed]:
    return [Listed(Path(each.name), [each.name]) for each in shards]


def _list(source: str) -> list[Shard]:
    if storage.is_local(source):
        return [Shard(str(file.path), file.names[0]) for file in list_files(Path(source).expanduser())]
    if not source.lower().endswith(SUFFIXES) and posixpath.splitext(source)[1]:
        return []  # Text, which is refused with no request made.
    system = file_system(source)
    system.invalidate_cache()
    paths = system.glob(source) if glob.has_magic(source) else system.find(source)
    folder = posixpath.commonpath([posixpath.dirname(path) for path in paths] or [""])
    protocol = source.partition("://")[0]
    return [Shard(f"{protocol}://{path.lstrip('/')}", posixpath.relpath(path, folder)) for path in sorted(paths)]


def _named_outright(source: str, splits: SplitFiles) -> list[Shard]:
    shards: dict[str, Shard] = {}
    for split in SPLITS:
        for pattern in splits.patterns(split):
            listed = _list(posixpath.join(source, pattern))
            if not listed and pattern.lower().endswith(SUFFIXES):
                raise RelposError(f"data.splits.{split}: {source} has no {pattern}.")
            for path, name, _ in listed:
                own = Shard(path, posixpath.join(posixpath.dirname(pattern), name), split)
                if shards.setdefault(path, own).split != split and path.lower().endswith(SUFFIXES):
                    raise RelposError(f"data.splits: {path} is in both {shards[path].split} and {split}.")
    return list(shards.values())


def open_shards(config: DataConfig, shards: list[Shard], tokenizer: Tokenizer) -> Corpus:
    name, tokenizer = printable(config.source), tokenizer.with_start_token(config.prime)
    tokenizer.check_ids("data.eos", config.eos)
    separators = {*tokenizer.boundaries, *config.eos, *_recorded_separators(shards, tokenizer)}
    opened = {each: open_file(each.path, tokenizer.vocab_size) for each in shards}
    files = {
        split: TokenFiles([opened[each] for each in shards if each.split == split], token_dtype(tokenizer))
        for split in (None, "all", *SPLITS)
        if any(each.split == split for each in shards)
    }
    index = find_index(name, files, separators, tokenizer)
    splits = {
        split: ShardSplit.of(files.get(split) or files[None], own, tokenizer) for split, own in index.documents.items()
    }
    if empty := [split for split, own in splits.items() if not len(own)]:
        aside = f", once {index.copies:,} copies of other documents are left out" if index.copies else ""
        raise RelposError(f"data.source: {name} is too short: its {empty[0]} split is empty{aside}.")

    contents = {split: hashlib.sha256(own.digests.data).hexdigest() for split, own in index.documents.items()}
    by = "not at all" if "all" in splits else "as data.splits says" if config.splits else "by the files' names"
    copies = f"{name}: {index.copies:,} documents are copies of others, and are left out of training."
    return Corpus(
        name,
        storage.digest([tokenizer.definition, contents, config.prime]),
        tokenizer,
        dict(splits),
        how=index.how or by,
        warnings=(copies,) if index.copies else (),
        files={each.name: [file.tokens, int(storage.digest(file.stamp)[:8], 16)] for each, file in opened.items()},
        shuffles=config.shuffle and len(next(iter(splits.values())).ends) > 1,
        eos=next(iter(config.eos), None),
        passages=index.passages,
    )


def _recorded_separators(shards: list[Shard], tokenizer: Tokenizer) -> set[int]:
    """Of those that `relpos tokenize` wrote. It refuses any that are unfinished, or of another tokenizer."""
    separators = set()
    for path in dict.fromkeys(posixpath.join(posixpath.dirname(each.path), MANIFEST) for each in shards):
        if file_system(path).exists(path):
            try:
                manifest = dict(json.loads(file_system(path).cat_file(path)))
            except (ValueError, TypeError) as error:
                raise RelposError(f"{path} is damaged: {error}") from None
            storage.check_version(manifest, FORMAT_VERSION, path)
            if not manifest["is_whole"]:
                raise RelposError(f"The shards beside {path} are unfinished. Run relpos tokenize again.")
            if manifest["tokenizer_digest"] != storage.digest(tokenizer.definition):
                raise RelposError(
                    f"The shards beside {path} are not of the tokenizer {tokenizer.name}. "
                    f"Set data.tokenizer = {manifest['tokenizer']}."
                )
            separators.add(manifest["separator"])
    return separators
