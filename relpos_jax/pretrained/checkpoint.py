"""Opens a Hugging Face checkpoint. It gives exactly its authors' model, or an error."""

import contextlib
from collections.abc import Iterator

from flax.traverse_util import flatten_dict

from relpos_jax import storage
from relpos_jax.errors import RelposError, printable, unknown
from relpos_jax.model.weights import weight_shapes
from relpos_jax.options import Natural
from relpos_jax.pretrained import bloom, files, gpt2, gpt_neox, llama
from relpos_jax.pretrained.stored import Options, Tensors, Weights

FAMILIES = {
    "bloom": bloom.BLOOM,
    "gpt2": gpt2.GPT2,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": llama.QWEN2,
}


class Checkpoint:
    """`name` is a folder's, or the hub's. Its weights are not touched until they are asked for.

    Attributes:
        prime: The token that starts a document: BOS, or else EOS.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.files = files.Hub(name, revision) if files.is_hub_name(name) else files.Folder(name)
        given = Options(storage.read_json(self.files.require("config.json")))
        with self._naming_it():
            model_type = given.get("model_type", str, None)
            if model_type not in FAMILIES:
                raise unknown("family of model", model_type, FAMILIES)
            self._family = FAMILIES[model_type]
            self.config, self.training_length = self._family.describe(given)
            given.check_all_read()
            self.prime = _first_id(given)

    def weights(self) -> Weights:
        """One at a time, so that the host never needs room for them all."""
        paths, wanted = self.files.weights(), flatten_dict(weight_shapes(self.config), sep="/")
        with self._naming_it(), contextlib.ExitStack() as stack:
            tensors = Tensors(paths, self._family.prefix, stack)
            for name, x in self._family.weights(tensors, self.config):
                if x.shape != (shape := wanted.pop(name).shape):
                    raise RelposError(f"The tensor for {name} has the shape {x.shape}, but config.json gives {shape}.")
                yield name, x
            tensors.check_all_read()
        assert not wanted, wanted

    @contextlib.contextmanager
    def _naming_it(self) -> Iterator[None]:
        try:
            yield
        except RelposError as error:
            raise RelposError(f"Cannot load {printable(self.files.name)}. {error}") from None


def _first_id(given: Options) -> int | None:
    for name in ("bos_token_id", "eos_token_id"):
        ids = given.get(name, int | tuple[Natural, ...] | None, None)
        if isinstance(ids, tuple):
            ids = ids[0] if ids else None
        if ids is not None and ids >= 0:
            return ids
    return None
