"""Defines the options under [data]."""

import codecs
import dataclasses
import re
from typing import Any, Literal, Self

from relpos_jax.errors import RelposError
from relpos_jax.options import Checked, Count, Natural, Positive, convert
from relpos_jax.scopes import Scope, setting

SPLITS = ("train", "validation", "test")

# This is the version of the rules by which a source becomes splits. A run keeps those that it began with.
RULES = 4

MOST_BPE_TOKENS = 2**20

# These are pairs of a source and its share. Users give a table, which `config.layering.nest` turns into these.
Shares = tuple[tuple[Any, ...], ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitFiles(Checked):
    """Names each split's file, folder or glob within `data.source`, or a list of them. Token files need no test."""

    train: str | tuple[str, ...]
    validation: str | tuple[str, ...]
    test: str | tuple[str, ...] = ()

    def patterns(self, split: str) -> tuple[str, ...]:
        given = getattr(self, split)
        return (given,) if isinstance(given, str) else given


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig(Checked):
    """Says where the tokens come from.

    Attributes:
        source: A file, folder or glob; "stdlib", "enwik8", "text8" or "tinyshakespeare"; or "task:" and
            a task's name.
        mixture: Several sources with their shares of the training tokens, in place of `source`.
        encoding: The encoding of files that have no byte-order mark. "raw" takes their bytes as they are.
        text_field: The key that holds the text in JSON Lines, or the column in CSV, TSV or Parquet.
        dtype: The type of the ids in token files that have no header. The default is uint16, or uint32 for a
            tokenizer with more ids than that holds.
        tokenizer: "bytes"; "bpe:N" to train one of N tokens; a Hugging Face model's name; or a tokenizer.json.
        prime: The id of the token that stands before each document. The default is a newline's.
        eos: The ids that end a document. Training predicts the first after each one, and generation stops at any.
            The default is the tokenizer's EOS, if it has one.
        shuffle: Train in a new order in each epoch: of the documents for a model with memory, and of the windows
            for any other.
        random_windows: Each row starts at a random token in every step, where it would read on from the step before.
        task_length: The largest problem in a task's training data. A task may have a default of its own.
        haystack: The corpus in which a task such as "task:passkey" hides its keys. It is given as `source` is.
        splits: Each split's files, or "hash" to ignore their names. By default, names that give splits are honoured.
        allow_changed_text: Go on where the tokenizer changes or drops characters, and record how many.
    """

    source: str = setting("stdlib", Scope.DATA)
    mixture: Shares | None = setting(None, Scope.DATA)
    encoding: str = setting("utf-8", Scope.DATA)
    text_field: str = setting("text", Scope.DATA)
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = setting(None, Scope.DATA)
    tokenizer: str = setting("bytes", Scope.DATA)
    prime: Natural | None = setting(None, Scope.DATA)
    eos: tuple[Natural, ...] | None = setting(None, Scope.DATA)
    shuffle: bool = setting(True, Scope.DATA)
    random_windows: bool = setting(False, Scope.DATA)
    task_length: Count = setting(16, Scope.DATA)
    haystack: str = setting("stdlib", Scope.DATA)
    splits: SplitFiles | Literal["hash"] | None = setting(None, Scope.DATA)
    allow_changed_text: bool = setting(False, Scope.DATA)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.source:
            raise RelposError("source is empty.")
        if self.mixture is not None:
            object.__setattr__(self, "mixture", self._checked_mixture(self.mixture))
        if self.random_windows and self.mixture:
            raise RelposError("random_windows takes one source, not a mixture.")
        if not self.haystack or task_in(self.haystack) is not None:
            raise RelposError(f"haystack must be a corpus, not {self.haystack!r}.")
        if self.tokenizer.startswith("bpe:") and not 256 <= (self.bpe_size or 0) <= MOST_BPE_TOKENS:
            raise RelposError(
                f"tokenizer must be bpe:N with N from 256 to {MOST_BPE_TOKENS:,}, as in bpe:1024, not {self.tokenizer}."
            )
        try:
            if self.encoding != "raw":
                "".encode(codecs.lookup(self.encoding).name)
        except LookupError:
            raise RelposError(f"Unknown encoding {self.encoding!r}. Try utf-8, latin-1, cp1252 or raw.") from None

    def _checked_mixture(self, pairs: Shares) -> Shares:
        if not pairs or any(len(pair) != 2 for pair in pairs):
            raise RelposError('mixture must be a table of sources and shares, such as {"books/" = 3, "code/" = 1}.')
        if self.source != DataConfig.source or isinstance(self.splits, SplitFiles):
            raise RelposError("mixture takes the place of source, and of any files named in splits. Keep one of them.")
        shares = {convert(name, str, "mixture"): convert(x, Positive, f"the share of {name}") for name, x in pairs}
        if len(shares) < len(pairs) or any(not name or task_in(name) is not None for name in shares):
            raise RelposError(f"mixture must name different corpora, and no task, not {[name for name, _ in pairs]}.")
        return tuple(sorted(shares.items()))

    def of_source(self, source: str) -> Self:
        """Returns the same options for reading another source."""
        return dataclasses.replace(self, source=source, mixture=None, splits="hash" if self.splits == "hash" else None)

    @property
    def as_set(self) -> str:
        return f"data.mixture = {dict(self.mixture)}" if self.mixture else f"data.source = {self.source}"

    @property
    def by_source(self) -> list[Self]:
        """Holds the options for reading each source by itself."""
        return [self.of_source(name) for name, _ in self.mixture] if self.mixture else [self]

    @property
    def sources(self) -> list[str]:
        return [name for name, _ in self.mixture] if self.mixture else [self.source]

    @property
    def bpe_size(self) -> int | None:
        """Gives N if the tokenizer is "bpe:N", and otherwise None."""
        match = re.fullmatch("bpe:([0-9]{1,9})", self.tokenizer)
        return int(match[1]) if match else None

    @property
    def task(self) -> str | None:
        return task_in(self.source)


def task_in(source: object) -> str | None:
    """Returns the name of the task that a source names, if it names one."""
    return source.removeprefix("task:") if isinstance(source, str) and source.startswith("task:") else None
