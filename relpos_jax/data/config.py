"""The options under [data]."""

import codecs
import dataclasses

from relpos_jax.bearings import Bearing, setting
from relpos_jax.errors import RelposError
from relpos_jax.options import Checked, Count


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig(Checked):
    """Where the tokens come from.

    Attributes:
        source: A file, folder or glob; "stdlib", "enwik8", "text8" or "tinyshakespeare"; or "task:" and
            one of copy, reverse, addition and recall.
        encoding: Of files with no byte-order mark. "raw" takes their bytes as they are.
        text_field: The key that holds the text in JSON Lines.
        tokenizer: "bytes", a Hugging Face model's name, or the path of a tokenizer.json.
        task_length: The largest problem in a task's training data.
    """

    source: str = setting("stdlib", Bearing.DATA)
    encoding: str = setting("utf-8", Bearing.DATA)
    text_field: str = setting("text", Bearing.DATA)
    tokenizer: str = setting("bytes", Bearing.DATA)
    task_length: Count = setting(16, Bearing.DATA)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.source:
            raise RelposError("source is empty.")
        try:
            if self.encoding != "raw":
                "".encode(codecs.lookup(self.encoding).name)
        except LookupError:
            raise RelposError(f"Unknown encoding {self.encoding!r}. Try utf-8, latin-1, cp1252 or raw.") from None

    @property
    def task(self) -> str | None:
        return self.source.removeprefix("task:") if self.source.startswith("task:") else None
