"""A trained model, as users get it."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from relpos_jax.arrays import Params
from relpos_jax.data.tokenizers import Tokenizer, load_tokenizer
from relpos_jax.errors import RelposError
from relpos_jax.mesh import one_device
from relpos_jax.model.transformer import Transformer
from relpos_jax.runs import weights
from relpos_jax.runs.config import RunConfig
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.origins import open_origin
from relpos_jax.runs.sections import Checkpoint

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    """A trained model.

    Attributes:
        variables: For `model.apply`.
        step: The step of the checkpoint that they came from. It is 0 for a pretrained model as it came.
        training_length: The most keys that a query saw in training.
        revision: Of the pretrained model, or the run, that it started from.
    """

    model: Transformer
    variables: dict[str, Params]
    step: int
    training_length: int
    _tokenizer: Tokenizer
    revision: str | None = None

    def __repr__(self) -> str:
        """One line, because a notebook shows what a cell returns."""
        parameters = sum(x.size for x in jax.tree.leaves(self.variables))
        return f"<Run: {self.model.config.kind}, {parameters:,} parameters, step {self.step}>"

    def encode(self, text: str) -> np.ndarray:
        """The tokens of a document that starts with `text`, after the token that primes every document."""
        parts = self._tokenizer.encode([text.encode(errors="surrogateescape")])
        return np.concatenate([[self._tokenizer.prime], *(part.ids for part in parts)]).astype(np.int32)

    def decode(self, tokens: Sequence[int] | np.ndarray | jax.Array) -> str:
        """The text that `tokens` add to a document, with any space that they start with."""
        return self._tokenizer.decode(np.asarray(tokens).tolist())


class _NoTokenizer(Tokenizer):
    """Stands in where a model has no tokenizer that loads, and says why when it is first needed."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def encode(self, chunks: Iterable[bytes]) -> NoReturn:
        raise RelposError(self._reason)

    def decode(self, ids: Sequence[int]) -> NoReturn:
        raise RelposError(self._reason)


def load(folder: RunFolder, checkpoint: Checkpoint) -> Run:
    config = folder.read_config().replaced(eval={"checkpoint": checkpoint})
    if folder.has_other_code(config):
        log.warning("The scheme's code has changed since %s trained. Its weights are used with the new.", folder.path)
    step, params = weights.trained_weights(folder, config, config.model, _here())
    return _as_run(config, step, params, folder.tokenizer(config.data.tokenizer))


def load_untrained(config: RunConfig) -> Run:
    """The origin of `config` as it is, under that config's model."""
    params = weights.starting_weights(config, config.model, _here())
    return _as_run(config, 0, params, load_tokenizer(config.data.tokenizer))


def load_origin(name: str) -> Run:
    origin = open_origin(name)
    tokenizer: Tokenizer = _NoTokenizer(f"{name} has no tokenizer.json, so it takes and gives only token ids.")
    if origin.data:
        try:
            tokenizer = load_tokenizer(origin.data["tokenizer"]).primed_with(origin.data["prime"])
        except RelposError as error:
            tokenizer = _NoTokenizer(str(error))
    variables = _free_of_our_mesh(weights.fitting_weights(origin, origin.model, _here()))
    return Run(Transformer(origin.model), variables, 0, origin.record.keys, tokenizer, origin.record.revision)


def _as_run(config: RunConfig, step: int, params: Params, tokenizer: Tokenizer) -> Run:
    model = Transformer(dataclasses.replace(config.model, backend="auto"))  # It may have trained on other hardware.
    primed, revision = tokenizer.primed_with(config.data.prime), config.origin.revision if config.origin else None
    return Run(model, _free_of_our_mesh(params), step, config.training_keys, primed, revision)


def _here() -> Mesh:
    return one_device(jax.local_devices()[0])


def _free_of_our_mesh(params: Params) -> dict[str, Params]:
    """To be used under any. Each weight gives way to its copy, so that a large model is never there twice."""

    def copy(x: jax.Array) -> jax.Array:
        on_the_host = np.array(x)
        x.delete()
        return jnp.asarray(on_the_host)

    return {"params": jax.tree.map(copy, params)}
