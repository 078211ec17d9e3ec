"""Opens a source of token files as a corpus."""

import hashlib
from collections.abc import Collection

from relpos_jax import storage
from relpos_jax.data.config import DataConfig
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.ends import Marks
from relpos_jax.data.listing import File
from relpos_jax.data.shards.files import TokenFile, TokenFiles, open_file
from relpos_jax.data.shards.index import find_index
from relpos_jax.data.shards.manifest import check_all_there, manifests_beside
from relpos_jax.data.shards.series import check_no_gaps, in_order
from relpos_jax.data.shards.split import ShardSplit
from relpos_jax.data.sources import Listing
from relpos_jax.data.splitter import check_sizes
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import printable


def open_shards(config: DataConfig, source: Listing, tokenizer: Tokenizer) -> Corpus:
    manifests = manifests_beside([each.location for each in source.files], tokenizer)
    opened = {each: open_file(each.location, tokenizer.vocab_size, config.dtype) for each in in_order(source.files)}
    for folder, manifest in manifests.items():
        check_all_there(folder, manifest)
    check_no_gaps(source.files)

    stops = set(tokenizer.ends.stops)
    marks = tokenizer.marks.also_cutting_at(stops - tokenizer.special.keys())
    marks = marks.also_cutting_at(each.separator for each in manifests.values())
    says_where_documents_end = manifests or any(file.idx for file in opened.values())
    return corpus_of(config, source, opened, tokenizer, marks, () if says_where_documents_end else marks.edges | stops)


def corpus_of(
    config: DataConfig,
    source: Listing,
    opened: dict[File, TokenFile],
    tokenizer: Tokenizer,
    marks: Marks,
    fallback: Collection[int] = (),
) -> Corpus:
    """Joins the files in the order given. `marks` and `fallback` are as `find_index` takes them."""
    name = printable(config.source)
    files = {
        split: TokenFiles([file for each, file in opened.items() if each.split == split], tokenizer.dtype)
        for split in (None, *source.splits)
        if any(each.split == split for each in opened)
    }
    index = find_index(name, files, marks, fallback, tokenizer)
    splits = {
        split: ShardSplit.of(files.get(split) or files[None], own, tokenizer) for split, own in index.documents.items()
    }
    warnings = check_sizes(name, {split: len(own) for split, own in splits.items()}, index.copies)
    contents = {split: hashlib.sha256(own.digests.data).hexdigest() for split, own in index.documents.items()}
    return Corpus(
        name,
        storage.digest([tokenizer.definition, contents, config.prime]),
        tokenizer,
        dict(splits),
        how=str(source.split_by or index.how),
        warnings=tuple(warnings),
        files={each.name: [file.tokens, int(storage.digest(file.stamp)[:8], 16)] for each, file in opened.items()},
    )
