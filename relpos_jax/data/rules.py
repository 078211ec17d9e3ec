"""Holds today's rules for turning a source into batches. legacy.py overrides them for earlier releases' runs."""

from collections.abc import Collection, Iterable, Iterator

from relpos_jax.data.config import RULES, DataConfig, SplitFiles
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.documents import Document, read_documents
from relpos_jax.data.listing import File
from relpos_jax.data.shards.source import open_shards
from relpos_jax.data.sources import Listing, check_all_parts, find_source
from relpos_jax.data.tasks import Task
from relpos_jax.data.tokenizers import Encoded, Tokenizer


class Rules:
    version = RULES
    leaves_out_copies = True

    def task(self, task: Task) -> Task:
        return task

    def tokenizer(self, config: DataConfig, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer.with_ends(config.prime, config.eos)

    def find(self, config: DataConfig, whole: bool = False, only: Collection[str] | None = None) -> Listing:
        source = find_source(config, whole, only)
        are_picked = only is not None or isinstance(config.splits, SplitFiles)
        if not (are_picked or source.has_tokens):
            check_all_parts(config.source, source.files)
        return source

    def open_shards(self, config: DataConfig, source: Listing, tokenizer: Tokenizer) -> Corpus:
        return open_shards(config, source, tokenizer)

    def read(self, file: File, config: DataConfig) -> Iterator[Document]:
        return read_documents(file, config)

    def cut(self, parts: Iterable[Encoded], tokenizer: Tokenizer, is_file: bool) -> Iterator[tuple[bool, Encoded]]:
        """Cuts the tokens of a file or a record into documents, and says of each part whether it opens one.

        A record may be a chat, whose turns end with the EOS. A file has no other way to show where a document ends.
        """
        marks = tokenizer.marks.also_cutting_at(tokenizer.named_eos if is_file else ())
        for opens, (ids, widths, _), own in marks.cut((part, part.ids) for part in parts):
            yield opens, Encoded(ids[own], None if widths is None else widths[own])


TODAYS_RULES = Rules()
