"""Trains the byte-level BPE that `data.tokenizer = "bpe:N"` asks for."""

import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from relpos_jax import storage
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.decoding import CHUNK
from relpos_jax.data.split import Split
from relpos_jax.data.tokenizer_files import byte_level_bpe
from relpos_jax.data.tokenizers import pieces
from relpos_jax.errors import DamagedError

log = logging.getLogger(__name__)


def train_bpe(corpora: Sequence[Corpus], size: int) -> str:
    """The JSON of a tokenizer that has seen only the training splits. It is trained once, and kept in the cache."""
    import tokenizers

    corpora, source = sorted(corpora, key=lambda each: each.fingerprint), " + ".join(each.name for each in corpora)
    name = storage.digest([[each.fingerprint for each in corpora], size, tokenizers.__version__])[:20] + ".json"
    try:
        model = storage.read_json(storage.resolve(storage.cache_folder("tokenizers") / name))
    except (OSError, DamagedError):
        model = {}
    if model.pop("digest", None) != storage.digest(model):
        log.info("Training a BPE of %s tokens on the training split of %s", f"{size:,}", source)
        model = _vocabulary_and_merges([each.splits["train"] for each in corpora], size)
        signed = json.dumps(model | {"digest": storage.digest(model)})
        storage.write(storage.resolve(storage.writable_cache_folder("tokenizers") / name), signed)
    if len(model["vocab"]) < size:
        log.warning("%s has so few different words that its BPE has only %d tokens.", source, len(model["vocab"]))
    return byte_level_bpe(**model)


def _vocabulary_and_merges(splits: list[Split], size: int) -> dict[str, Any]:
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    every_byte = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=every_byte, show_progress=False)
    tokenizer.train_from_iterator((text for split in splits for text in _texts(split)), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": model["merges"]}


def _texts(split: Split) -> Iterator[str]:
    """A split that was cut by bytes may end within a character, which belongs to the next split."""
    for start, end in zip(split.ends - split.document_lengths(), split.ends, strict=True):
        chunks = (split.tokens[at : min(at + CHUNK, end)].tobytes() for at in range(start, end, CHUNK))
        yield from (piece.decode(errors="ignore") for piece in pieces(chunks))
