"""Opens a source of token files as a corpus."""

import hashlib
from collections.abc import Collection

from relpos_jax import storage
from relpos_jax.data.config import SPLITS, DataConfig
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.ends import Marks
from relpos_jax.data.shards.files import TokenFile, TokenFiles, open_file
from relpos_jax.data.shards.index import find_index
from relpos_jax.data.shards.listing import Shard, check_no_gaps, in_order
from relpos_jax.data.shards.manifest import check_all_there, manifests_beside
from relpos_jax.data.shards.split import ShardSplit
from relpos_jax.data.splitter import check_sizes
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import printable


def open_shards(config: DataConfig, shards: list[Shard], tokenizer: Tokenizer) -> Corpus:
    manifests = manifests_beside([each.path for each in shards], tokenizer)
    opened = {each: open_file(each.path, tokenizer.vocab_size, config.dtype) for each in in_order(shards)}
    for folder, manifest in manifests.items():
        check_all_there(folder, manifest)
    check_no_gaps(shards)

    stops = set(tokenizer.ends.stops)
    marks = tokenizer.marks.also_cutting_at(stops - tokenizer.special.keys())
    marks = marks.also_cutting_at(each.separator for each in manifests.values())
    if manifests or any(file.idx for file in opened.values()):
        return corpus_of(config, opened, tokenizer, marks)
    return corpus_of(config, opened, tokenizer, marks, fallback=marks.edges | stops)


def corpus_of(
    config: DataConfig,
    opened: dict[Shard, TokenFile],
    tokenizer: Tokenizer,
    marks: Marks,
    fallback: Collection[int] = (),
) -> Corpus:
    """Joins the files in the order given. `marks` and `fallback` are as `find_index` takes them."""
    name = printable(config.source)
    files = {
        split: TokenFiles([file for each, file in opened.items() if each.split == split], tokenizer.dtype)
        for split in (None, "all", *SPLITS)
        if any(each.split == split for each in opened)
    }
    index = find_index(name, files, marks, fallback, tokenizer)
    splits = {
        split: ShardSplit.of(files.get(split) or files[None], own, tokenizer) for split, own in index.documents.items()
    }
    warnings = check_sizes(name, {split: len(own) for split, own in splits.items()}, index.copies)
    contents = {split: hashlib.sha256(own.digests.data).hexdigest() for split, own in index.documents.items()}
    by = "not at all" if "all" in splits else "as data.splits says" if config.splits else "by the files' names"
    return Corpus(
        name,
        storage.digest([tokenizer.definition, contents, config.prime]),
        tokenizer,
        dict(splits),
        how=index.how or by,
        warnings=tuple(warnings),
        files={each.name: [file.tokens, int(storage.digest(file.stamp)[:8], 16)] for each, file in opened.items()},
    )
