"""A run's folder: what is in it, whether a config may continue it, and how to load its model."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh

from relpos_jax import mesh as meshes
from relpos_jax import options, storage
from relpos_jax.arrays import Params
from relpos_jax.data.dataset import Dataset
from relpos_jax.data.tokenizers import Tokenizer, load_tokenizer
from relpos_jax.errors import RelposError
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.transformer import Transformer, weight_shapes
from relpos_jax.training import checkpoints
from relpos_jax.training.config import RunConfig
from relpos_jax.training.settings import Settings, flatten, spell

FORMAT_VERSION = 1

# A run that is continued keeps its model, less the options that only say how to compute it, and its batches.
_FREE = ("model.backend", "model.remat", "model.scan_layers")
_FIXED = ("model.", "train.batch_size", "train.segment_length", "train.segments_per_step", "train.seed")


class RunFolder:
    def __init__(self, workdir: epath.PathLike) -> None:
        self.path = storage.resolve(workdir)
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.results = self.path / "results.csv"
        self.loss_by_position = self.path / "loss_by_position.csv"
        self._tokenizer = self.path / "tokenizer.json"

    def read(self) -> tuple[Settings, str]:
        """The saved settings, and the fingerprint of the corpus."""
        if not self.config.exists():
            raise RelposError(f"{self.path} is not a run folder: it has no config.json.")
        stored = storage.read_json(self.config)
        storage.check_version(stored, FORMAT_VERSION, self.config)
        return {key: stored[key] for key in options.schema(RunConfig)}, stored["corpus"]

    def write(self, config: RunConfig, dataset: Dataset) -> None:
        if dataset.tokenizer.definition is not None:
            storage.write(self._tokenizer, dataset.tokenizer.definition)
        stored = {"format_version": FORMAT_VERSION, "corpus": dataset.fingerprint, **config.to_settings()}
        storage.write(self.config, json.dumps(stored, indent=2) + "\n")

    def tokenizer(self, name: str) -> Tokenizer:
        """The tokenizer `name`: the run's own copy if it has that one, so that a hub's update changes nothing."""
        own = self._tokenizer.exists() and self.read()[0]["data"]["tokenizer"] == name
        return load_tokenizer(name, self._tokenizer.read_text() if own else None)

    def check_continues(self, config: RunConfig, dataset: Dataset) -> None:
        settings, fingerprint = self.read()
        old, new = flatten(RunConfig.from_settings(settings).to_settings()), flatten(config.to_settings())
        advice = "Use another --workdir for a new run."
        for key in new | old:
            if key.startswith(_FIXED) and key not in _FREE and old.get(key) != new.get(key):
                change = f"{key} = {spell(old.get(key))}, not {spell(new.get(key))}"
                raise RelposError(f"{self.path} holds a run with {change}. {advice}")
        if fingerprint != dataset.fingerprint:
            raise RelposError(f"{changed_corpus(self, fingerprint, config.data.source, dataset)} {advice}")

    def read_weights(self, model: ModelConfig, mesh: Mesh) -> tuple[int, Params]:
        """The step and weights of the newest whole checkpoint. It changes nothing, so a job may be running."""
        shapes = weight_shapes(model)
        shardings = meshes.weight_shardings(mesh, shapes)
        shapes = jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings)
        if (found := checkpoints.restore_newest(self.checkpoints, {"params": shapes}, repair=False)) is None:
            raise RelposError(f"{self.path} has no checkpoint yet.")
        return found[0], found[1]["params"]


def changed_corpus(folder: RunFolder, fingerprint: str, source: str, dataset: Dataset) -> str:
    return (
        f"The corpus has changed: {folder.path} was trained on data with the fingerprint {fingerprint[:12]}, "
        f"and data.source = {source} now gives {dataset.fingerprint[:12]}."
    )


@dataclasses.dataclass(frozen=True)
class Run:
    """A trained model.

    Attributes:
        variables: For `model.apply`.
        step: The step of the checkpoint that they came from.
        training_length: The most keys that a query saw in training.
    """

    model: Transformer
    variables: dict[str, Any]
    step: int
    training_length: int
    _tokenizer: Tokenizer

    def encode(self, text: str) -> np.ndarray:
        """The tokens of a document that starts with `text`, after the token that primes every document."""
        parts = self._tokenizer.encode([text.encode(errors="surrogateescape")])
        return np.concatenate([[self._tokenizer.prime], *(ids for ids, _ in parts)]).astype(np.int32)

    def decode(self, tokens: Sequence[int] | np.ndarray | jax.Array) -> str:
        return self._tokenizer.decode(np.asarray(tokens).tolist())


def load_run(workdir: epath.PathLike) -> Run:
    folder = RunFolder(workdir)
    config = RunConfig.from_settings(folder.read()[0])
    device = jax.local_devices()[0]
    step, params = folder.read_weights(config.model, meshes.one_device(device))
    variables = {"params": jax.tree.map(lambda x: jax.numpy.asarray(np.array(x)), params)}
    model = Transformer(dataclasses.replace(config.model, backend="auto"))  # It may have trained on other hardware.
    return Run(model, variables, step, config.training_keys, folder.tokenizer(config.data.tokenizer))
