"""Opens the base model that `init_from` names, a pretrained one or a run of ours, for its settings and weights."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh
from jaxtyping import Array

from relpos_jax import distributed, options, storage
from relpos_jax.config.layering import Settings, flatten
from relpos_jax.config.lengths import TrainedLengths
from relpos_jax.config.schema import BaseModelRecord, RunConfig
from relpos_jax.data.tokenizer_files import own_bos
from relpos_jax.data.tokenizers import load_tokenizer
from relpos_jax.errors import RelposError
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.weights import weight_shapes
from relpos_jax.pretrained.checkpoint import Checkpoint
from relpos_jax.pretrained.files import is_hub_name
from relpos_jax.runs import checkpoints
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.progress import progress_bar

# The defaults suit a small model from scratch. Their rate would wreck a pretrained one.
_FINE_TUNING_RATE = 5e-5
_FINE_TUNING_SEGMENT = 512


@dataclasses.dataclass
class BaseModel:
    """A run can start from this model's weights.

    Attributes:
        tokenizer: Its tokenizer's name for `data.tokenizer`, if it has one.
        ends: Its `data.prime` and `data.eos`.
        defaults: The settings under `model` and `train` for training on from it.
        weights: Yields each weight with its name, such as "layer_0/query/kernel".
        dropout: The rates of dropout in a pretrained model's config, which we do not take.
    """

    record: BaseModelRecord
    model: ModelConfig
    tokenizer: str | None
    ends: Settings
    defaults: Settings
    weights: Callable[[Mesh], Iterable[tuple[str, np.ndarray | Array]]]
    dropout: Settings = dataclasses.field(default_factory=dict)

    def settings_for(self, given: Settings) -> Settings:
        """Returns the settings that the base model supplies. `given` may name a tokenizer that it lacks."""
        tokenizer = flatten(given).get("data.tokenizer", self.tokenizer)
        if tokenizer is None and self.model.vocab_size != 256:
            raise RelposError(f"{self.record.source} has no tokenizer.json. Name one in data.tokenizer.")
        data = {"tokenizer": tokenizer, **self.ends} if self.tokenizer or tokenizer not in (None, "bytes") else {}
        return self.defaults | {"data": data}

    def starts_prompts(self, prime: int | None) -> bool:
        """A prompt has the start token `prime`, unless that is a pretrained model's and its tokenizer adds none."""
        if self.tokenizer and prime == self.ends["prime"] and not self.record.is_a_run:
            with contextlib.suppress(RelposError):  # A tokenizer that does not load says so when it is needed.
                return own_bos(self.tokenizer) is not None
        return True

    def record_for(self, config: RunConfig) -> BaseModelRecord:
        """Returns the record for a run with `config`. It refuses a tokenizer or sizes that the weights do not fit."""
        name, own, given = self.record.source, self.tokenizer, config.data.tokenizer
        if config.data.bpe_size or (
            own not in (None, given) and load_tokenizer(own).definition != load_tokenizer(given).definition
        ):
            raise RelposError(
                f"The weights of {name} are for its own tokenizer, not for data.tokenizer = {given}. Leave that out."
            )
        for model in (config.model, config.eval_model):
            self._check_shapes(model)
        if config.model.is_relative or type(config.model.scheme) is type(self.model.scheme):
            return self.record
        return dataclasses.replace(self.record, lengths=dataclasses.replace(self.record.lengths, positions=0))

    def _check_shapes(self, model: ModelConfig) -> None:
        old, new = weights_by_name(self.model), weights_by_name(model)
        for weight in new:
            if weight in old and old[weight].shape != new[weight].shape and not weight.startswith("positions_"):
                raise RelposError(
                    f"The model's settings do not fit {self.record.source}: its {weight} has the shape "
                    f"{old[weight].shape}, and they ask for {new[weight].shape}."
                )


def _pretrained(name: str, revision: str | None) -> BaseModel:
    with distributed.failing_together():
        checkpoint = Checkpoint(name, revision)
        revision, tokenizer = checkpoint.files.revision(), checkpoint.files.tokenizer()
        ends = {"prime": checkpoint.bos(), "eos": checkpoint.eos()}
    if len(set(distributed.gather(revision))) > 1:
        raise RelposError(f"The hosts have different revisions of {name}.")
    model, length = checkpoint.config, checkpoint.training_length
    lengths = TrainedLengths(keys=length, positions=length, unscaled_keys=checkpoint.unscaled_length)

    # Our training defaults stay in force, since a pretrained config does not say how to pack documents.
    settings = options.to_plain(model)
    for option in model.scheme.training_defaults(model.embedding_size).keys() - model.scheme.as_given().keys():
        del settings["scheme"][option]
    segment_length = min(length, _FINE_TUNING_SEGMENT) if model.is_relative else length
    defaults = {"model": settings, "train": {"learning_rate": _FINE_TUNING_RATE, "segment_length": segment_length}}

    def weights(_: Mesh) -> Iterator[tuple[str, np.ndarray]]:
        with progress_bar("Loading weights", len(weights_by_name(model)), leave=False) as bar:
            for weight in checkpoint.weights():
                yield weight
                bar.update()

    record = BaseModelRecord(source=name, revision=revision, lengths=lengths)
    return BaseModel(record, model, tokenizer, ends, defaults, weights, checkpoint.dropout)


def of_a_run(folder: RunFolder, step: int | None) -> BaseModel:
    """Opens a step of one of our runs, or else its newest. The revision names the step and its checksums."""
    config = folder.with_lengths(folder.read_config())
    if not (steps := distributed.on_leader(lambda: checkpoints.saved_steps(folder.checkpoints))):
        advice = f" Start from {config.init_from}." if config.init_from else ""
        raise RelposError(f"{folder.path} has no checkpoint yet, so it has no weights of its own.{advice}")
    step = step if step in steps else steps[0]
    digest = distributed.on_leader(lambda: checkpoints.digest_of_weights(folder.checkpoints, step))
    folder.warn_of_other_code(config)
    model = dataclasses.replace(config.model, backend="auto")
    train = {"segment_length": config.train.segment_length, "learning_rate": config.train.learning_rate}
    return BaseModel(
        BaseModelRecord(source=str(folder.path), revision=f"step-{step}-{digest[:16]}", lengths=config.trained_lengths),
        model,
        folder.name_of_tokenizer(config),
        ends={"prime": config.data.prime, "eos": config.data.eos},
        defaults={"model": options.to_plain(model), "train": train},
        weights=lambda mesh: flatten_dict(folder.read_weights(model, mesh, step)[1], sep="/").items(),
    )


def open_base_model(name: str, revision: str | None = None) -> BaseModel:
    """Opens a base model as it is now or, given a `revision`, as it was then."""
    if is_hub_name(name):
        base = _pretrained(name, revision)
    elif not (folder := RunFolder(name)).config.exists():
        raise RelposError(f"{name} is neither a folder with a config.json, nor a name on the Hugging Face hub.")
    elif "format_version" in storage.read_json(folder.config):
        step = re.match(r"step-(\d+)-", revision or "")
        base = of_a_run(folder, int(step[1]) if step else None)
    elif storage.is_local(name):
        base = _pretrained(os.fspath(folder.path), revision)
    else:
        raise RelposError(f"A Hugging Face folder must be on this machine. Copy {name} here, or mount it.")
    if revision not in (None, base.record.revision):
        raise RelposError(f"{name} has changed: the run starts from {revision}, and it is now {base.record.revision}.")
    return base


def weights_by_name(model: ModelConfig) -> dict[str, jax.ShapeDtypeStruct]:
    return flatten_dict(weight_shapes(model), sep="/")


def base_model_of(config: RunConfig) -> BaseModel:
    """Opens the base model of a run, as it was when the run began."""
    assert config.origin is not None
    return open_base_model(config.origin.source, config.origin.revision)
