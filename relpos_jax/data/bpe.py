"""Trains the byte-level BPE that `data.tokenizer = "bpe:N"` asks for."""

import json
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from relpos_jax.data import cached
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.decoding import CHUNK
from relpos_jax.data.split import Split
from relpos_jax.data.tokenizer_files import byte_level_bpe
from relpos_jax.data.tokenizers import pieces

log = logging.getLogger(__name__)


def train_bpe(corpora: Sequence[Corpus], size: int) -> str:
    """Returns the JSON of a tokenizer that has seen only the training splits. It is trained once, and cached."""
    import tokenizers

    corpora, source = sorted(corpora, key=lambda each: each.fingerprint), " + ".join(each.name for each in corpora)

    def train() -> list[np.ndarray]:
        log.info("Training a BPE of %s tokens on the training split of %s.", f"{size:,}", source)
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        every_byte = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=every_byte, show_progress=False)
        tokenizer.train_from_iterator((text for each in corpora for text in _texts(each.splits["train"])), trainer)
        return [np.array(tokenizer.to_str().encode())]

    key = [[each.fingerprint for each in corpora], size, tokenizers.__version__]
    model = json.loads(cached.arrays("tokenizers", key, train)[0].item())["model"]
    if len(model["vocab"]) < size:
        log.warning("%s has so few different words that its BPE has only %d tokens.", source, len(model["vocab"]))
    return byte_level_bpe(model["vocab"], model["merges"])


def _texts(split: Split) -> Iterator[str]:
    """A split that was cut by bytes may end within a character, which belongs to the next split."""
    for start, end in zip(split.ends - split.document_lengths(), split.ends, strict=True):
        chunks = (split.tokens[at : min(at + CHUNK, end)].tobytes() for at in range(start, end, CHUNK))
        yield from (piece.decode(errors="ignore") for piece in pieces(chunks))
