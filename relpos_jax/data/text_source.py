"""Reads a source of text once, in bounded memory: it splits the documents, encodes them, and hands on the tokens."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from relpos_jax.data.config import DataConfig
from relpos_jax.data.documents import Document
from relpos_jax.data.on_every_core import encode_documents
from relpos_jax.data.rules import TODAYS_RULES, Rules
from relpos_jax.data.sources import Listing
from relpos_jax.data.splitter import Assigned, Splitter, check_sizes
from relpos_jax.data.tokenizers import Encoded, Tokenizer
from relpos_jax.errors import RelposError, printable


class TextSource:
    """Holds the files of a source of text, as they were when this was made."""

    def __init__(self, config: DataConfig, found: Listing, tokenizer: Tokenizer, rules: Rules = TODAYS_RULES) -> None:
        self.config, self.found, self.tokenizer, self.rules = config, found, tokenizer, rules
        self.name, self.splits = printable(config.source), found.splits
        self.stats = {file: file.path.stat() for file in found.files}

    def tokenize(self, scratch: Path, write: Callable[[Assigned, bool, Encoded], None]) -> tuple[str, list[str]]:
        """Returns how the source was split, and any warnings.

        Args:
            write: Takes each stretch of tokens in turn, after its file or record and whether it opens a document.
        """
        sizes, changed = dict.fromkeys(self.splits, 0), 0

        def checked(parts: Iterable[Encoded], document: str) -> Iterator[Encoded]:
            nonlocal changed
            for part in parts:
                if part.change and not self.config.allow_changed_text:
                    raise RelposError(
                        f"The tokenizer {self.tokenizer.name} loses part of the text of {document} in {self.name}: "
                        f"{part.change.describe()} does not come back from its tokens, so bits per byte would be too "
                        "low. Set data.allow_changed_text = true to go on, with a record of the share of bytes that "
                        "change."
                    )
                changed += part.change.bytes if part.change else 0
                yield part

        with tempfile.TemporaryFile(dir=scratch) as text, tempfile.TemporaryFile(dir=scratch) as index:
            splitter = Splitter(text, index, self._documents(), self.rules.leaves_out_copies)
            if splitter.size == 0:
                raise RelposError(f"data.source: {self.name} is empty.")
            documents, how = splitter.assign(whole_characters=self.tokenizer.definition is not None)
            for document, parts in encode_documents(documents, self.tokenizer, splitter.size):
                stretches = self.rules.cut(checked(parts, document.name), self.tokenizer, document.is_file)
                for number, (opens, part) in enumerate(each for each in stretches if len(each[1].ids)):
                    write(document, opens or number == 0, part)
                    sizes[document.split] += len(part.ids)

        warnings = check_sizes(self.name, sizes, splitter.copies)
        if changed:
            warnings.append(
                f"The tokenizer changes or drops {changed:,} of its {splitter.size:,} bytes "
                f"({100 * changed / splitter.size:.2g}%). Bits per byte counts those bytes, but not their cost."
            )
        return str(self.found.split_by or how), warnings

    def _documents(self) -> Iterator[Document]:
        """Yields the documents of every file, and then refuses a source that was written to meanwhile."""
        for file in self.found.files:
            yield from self.rules.read(file, self.config)
        for file, before in self.stats.items():
            if len({(each.st_ino, each.st_size, each.st_mtime_ns) for each in (before, file.path.stat())}) > 1:
                raise RelposError(f"{file.path} changed while it was being read. Run this again once it is finished.")
