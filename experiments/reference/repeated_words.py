"""A corpus that teaches a model to copy: each document is one random word, four times.

Only the context can predict it. The words differ in length, so looking a fixed distance back does not do. Most are
short, because a model learns to copy those first.
"""

import json
from pathlib import Path

import numpy as np

from relpos_jax import options
from relpos_jax.config.layering import Settings
from relpos_jax.data.config import DataConfig
from relpos_jax.data.dataset import tokenizer_for

DOCUMENTS, REPEATS, MEAN_SYLLABLES = 120_000, 4, 5


def write(folder: Path, text: Settings) -> Settings:
    """Returns the options under [data] that read it, with the tokenizer of those in `text`."""
    tokenizer = tokenizer_for(options.build(DataConfig, text, "data"))
    spellings = (tokenizer.decode([token]) for token in range(tokenizer.vocab_size))
    syllables = [each for each in spellings if each.isascii() and each.strip().isalpha() and each.isprintable()]
    rng = np.random.default_rng(0)

    def document() -> str:
        word = rng.choice(len(syllables), 1 + rng.geometric(1 / (MEAN_SYLLABLES - 1)))
        return "".join(syllables[i] for i in np.tile(word, REPEATS))

    folder.mkdir(parents=True, exist_ok=True)
    source, definition = folder / "words.jsonl", folder / "tokenizer.json"
    source.write_text("".join(json.dumps({"text": document()}) + "\n" for _ in range(DOCUMENTS)), "utf-8")
    if tokenizer.definition is None:  # Bytes.
        return {"source": str(source)}
    definition.write_text(tokenizer.definition, "utf-8")
    return {"source": str(source), "tokenizer": str(definition)}
