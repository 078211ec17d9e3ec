"""Opens a Hugging Face checkpoint. It gives exactly its authors' model, or an error."""

import contextlib
from collections.abc import Iterator

import numpy as np
from flax.traverse_util import flatten_dict

from relpos_jax import storage
from relpos_jax.data import tokenizer_files
from relpos_jax.errors import RelposError, printable, unknown
from relpos_jax.model.weights import weight_shapes
from relpos_jax.options import Count, Natural
from relpos_jax.pretrained import bloom, files, gemma3, gpt2, gpt_neox, llama, mistral, mpt, olmo2, qwen, smollm3
from relpos_jax.pretrained.family import Link
from relpos_jax.pretrained.stored import Options, Tensors, Weights

# Export takes the first that fits.
FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "smollm3": smollm3.SMOLLM3,
    "olmo2": olmo2.OLMO2,
    "gemma3_text": gemma3.GEMMA3,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "gpt2": gpt2.GPT2,
    "mpt": mpt.MPT,
    "bloom": bloom.BLOOM,
}


class Checkpoint:
    """Opens a folder, or a model on the hub. The weights are not touched until they are asked for.

    Attributes:
        training_length: The most keys that a query saw, by the config.
        dropout: The rates above 0 that the config gives, by name. `config` does not take them.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.files = files.open_files(name, revision)
        given = Options(storage.read_json(self.files.require("config.json")))
        with self._naming_it():
            model_type = given.get("model_type", str, None)
            if model_type not in FAMILIES:
                raise unknown("family of model", model_type, FAMILIES)
            self._family = FAMILIES[model_type]
            self.config, (_, self._positions, self._is_stretched) = self._family.read(given)
            stretched_to = given.get("max_sequence_length", Count | None, None) or 0  # As Vicuna-16k says it.
            given.check_all_read()
            self._bos, self._eos = _ids(given, "bos_token_id"), _ids(given, "eos_token_id")
        self.training_length = self._positions
        if self.config.scheme.rope_scaling():
            self.training_length = self.config.most_keys(max(self._positions, stretched_to))
        self.dropout = {name: rate for name, rate in given.matching("*drop*").items() if "summary" not in name}

    @property
    def unscaled_length(self) -> float:
        """RoPE's scaling stretches this length. transformers leaves it in the config, unless that has both."""
        scaling = self.config.scheme.rope_scaling()
        original = (scaling and scaling.original_max_position_embeddings) or self._positions
        if scaling and (self._is_stretched or original < self._positions):
            return self._positions / scaling.factor
        return self._positions

    def bos(self) -> int | None:
        """Returns a document's start token: the one that the tokenizer adds, or else the config's BOS, or its EOS."""
        tokenizer, added = self.files.tokenizer(), None
        with contextlib.suppress(RelposError):  # A tokenizer that does not load says so when it is needed.
            added = tokenizer_files.own_bos(tokenizer) if tokenizer else None
        return next((each for each in (added, *self._bos, *self._eos) if each is not None), None)

    def eos(self) -> list[int]:
        """Returns the tokens that end a document. A chat model may list more for generation than in its config."""
        more: tuple[int, ...] = ()
        with contextlib.suppress(RelposError):  # Offline, the hub's cache may not know that there is no such file.
            if path := self.files.find("generation_config.json"):
                more = _ids(Options(storage.read_json(path)), "eos_token_id")
        return [each for each in dict.fromkeys([*self._eos, *more]) if each < self.config.vocab_size]

    def weights(self) -> Weights:
        """Yields the weights one at a time, so that the host never needs room for them all."""
        paths, wanted = self.files.weights(), flatten_dict(weight_shapes(self.config), sep="/")
        with self._naming_it():
            tensors = Tensors(paths, self._family.prefix)
            tensors.ignore(*self._family.ignored)
            for name, x in self._read(tensors):
                if x.shape != (shape := wanted.pop(name).shape):
                    raise RelposError(f"The tensor for {name} has the shape {x.shape}, but config.json gives {shape}.")
                yield name, x
            tensors.check_all_read()
        assert not wanted, wanted

    def _read(self, tensors: Tensors) -> Weights:
        embedding, *others = self._family.links(self.config)
        head = next((each for each in self._family.heads if each in tensors), self._family.heads[0])
        if not self.config.tie_embeddings:
            others += [embedding, Link(head, ("unembedding",))]
        else:  # Of two tied tensors, either may be the one saved, or both.
            first, *copies = [each for each in (embedding.theirs, head) if each in tensors] or [embedding.theirs]
            yield "embedding", (table := tensors.take(first))
            if copies and not np.array_equal(tensors.take(head), table):
                raise RelposError(f"tie_word_embeddings is true, but {head} differs from {embedding.theirs}.")
            del table
        for link in others:
            yield from _as_ours(link, tensors.take(link.theirs))

    @contextlib.contextmanager
    def _naming_it(self) -> Iterator[None]:
        try:
            yield
        except RelposError as error:
            raise RelposError(f"Cannot load {printable(self.files.name)}. {error}") from None


def _as_ours(link: Link, x: np.ndarray) -> Weights:
    x = x.T if link.is_transposed else x
    if len(link.ours) == 1:
        yield link.ours[0], x.astype(np.float32) + np.float32(link.plus) if link.plus else x
        return
    if x.ndim == 0 or x.shape[-1] % (len(link.ours) * link.groups):
        raise RelposError(
            f"The fused q, k and v of {link.theirs} have the shape {x.shape}, which the heads do not divide."
        )
    parts = x.reshape(*x.shape[:-1], link.groups, len(link.ours), -1)
    for i, name in enumerate(link.ours):
        yield name, parts[..., i, :].reshape(*x.shape[:-1], -1)


def _ids(given: Options, name: str) -> tuple[int, ...]:
    ids = given.get(name, int | tuple[Natural, ...] | None, None)
    if isinstance(ids, tuple):
        return ids
    return () if ids is None or ids < 0 else (ids,)
