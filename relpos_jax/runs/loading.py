"""A trained model, as users get it."""

import dataclasses
import logging
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.arrays import Params
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.mesh import one_device
from relpos_jax.model.transformer import Transformer
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.sections import Checkpoint

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    """A trained model.

    Attributes:
        variables: For `model.apply`.
        step: The step of the checkpoint that they came from.
        training_length: The most keys that a query saw in training.
    """

    model: Transformer
    variables: dict[str, Params]
    step: int
    training_length: int
    _tokenizer: Tokenizer

    def __repr__(self) -> str:
        """One line, because a notebook shows what a cell returns."""
        parameters = sum(x.size for x in jax.tree.leaves(self.variables))
        return f"<Run: {self.model.config.scheme.kind}, {parameters:,} parameters, step {self.step}>"

    def encode(self, text: str) -> np.ndarray:
        """The tokens of a document that starts with `text`, after the token that primes every document."""
        parts = self._tokenizer.encode([text.encode(errors="surrogateescape")])
        return np.concatenate([[self._tokenizer.prime], *(part.ids for part in parts)]).astype(np.int32)

    def decode(self, tokens: Sequence[int] | np.ndarray | jax.Array) -> str:
        """The text that `tokens` add to a document, with any space that they start with."""
        return self._tokenizer.decode(np.asarray(tokens).tolist())


def load(folder: RunFolder, checkpoint: Checkpoint) -> Run:
    config = folder.read_config()
    if folder.has_other_code(config):
        log.warning("The scheme's code has changed since %s trained. Its weights are used with the new.", folder.path)
    step, params = folder.read_weights(config.model, one_device(jax.local_devices()[0]), checkpoint)
    params = jax.tree.map(lambda x: jnp.asarray(np.array(x)), params)  # Free of our mesh, to be used under any.
    model = Transformer(dataclasses.replace(config.model, backend="auto"))  # It may have trained on other hardware.
    return Run(model, {"params": params}, step, config.training_keys, folder.tokenizer(config.data.tokenizer))
