"""Loads a trained model in the form in which users get it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from relpos_jax.arrays import Params
from relpos_jax.config.lengths import TrainedLengths
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.ends import Ends
from relpos_jax.data.tasks.registry import stops_of
from relpos_jax.data.tokenizers import NoTokenizer, Tokenizer, load_tokenizer
from relpos_jax.distributed import one_device
from relpos_jax.errors import RelposError
from relpos_jax.model.architectures import build
from relpos_jax.model.generate import generate
from relpos_jax.runs import base_files, weights
from relpos_jax.runs.base_models import open_base_model
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.subjects import subject_of


@dataclasses.dataclass(frozen=True)
class Run:
    """This is a trained model, with its weights and its tokenizer.

    Attributes:
        model: A `Transformer`, or the model of your own that the run names.
        variables: The variables for `model.apply`.
        step: The step of the checkpoint that they came from. It is 0 for a pretrained model as it came.
        revision: The revision of the pretrained model, or the run, that it started from.
        base_files: Returns the files that its pretrained base model came with, such as the chat template.
    """

    model: Any
    variables: dict[str, Params]
    step: int
    _lengths: TrainedLengths
    tokenizer: Tokenizer
    revision: str | None = None
    base_files: Callable[[], dict[str, str]] = dataclasses.field(default=dict, compare=False)

    @property
    def ends(self) -> Ends:
        """Says how the model's documents start and end, and so how it is prompted."""
        return self.tokenizer.ends

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return self.ends.stops

    @property
    def training_length(self) -> int:
        """This is the most keys that a query saw in training, here or in any run that the weights came from."""
        return self._lengths.keys

    @property
    def context_length(self) -> int:
        """The model can use this many keys: `training_length`, or as many as a scaling of RoPE stretches that to."""
        return self._lengths.context_length(self.model.config)

    @property
    def most_positions(self) -> int | None:
        """One pass takes at most this many positions, if the scheme has a limit."""
        return self.model.config.longest_segment(self._lengths.positions)

    def __repr__(self) -> str:
        """Keeps to one line, because a notebook shows what a cell returns."""
        parameters = sum(x.size for x in jax.tree.leaves(self.variables))
        return f"<Run: {self.model.config.kind}, {parameters:,} parameters, step {self.step}>"

    def encode(self, text: str) -> np.ndarray:
        """Returns the tokens of a document that starts with `text`. They have one start token, even if `text` does."""
        parts = self.tokenizer.encode([text.encode(errors="surrogateescape")])
        return np.array(self.tokenizer.after_start([i for part in parts for i in part.ids.tolist()]), np.int32)

    def encode_prompt(self, text: str) -> np.ndarray:
        """Returns the tokens of a prompt. They have a start token only if the model was trained with one."""
        return np.array(self.tokenizer.prompt_ids(text), np.int32)

    def decode(self, tokens: Sequence[int] | np.ndarray | jax.Array) -> str:
        """Returns the text that `tokens` add to a document, with any space that they start with."""
        return self.tokenizer.decode(np.asarray(tokens).tolist())

    def generate(
        self,
        prompt: str,
        tokens: int = 200,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        key: jax.Array | None = None,
        window: int | None = None,
    ) -> str:
        """Returns the text that follows `prompt`, up to a stop token. The default `window` is `context_length`."""
        window = self.context_length if window is None else window
        choices: Any = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "key": key}
        choices |= {"repetition_penalty": repetition_penalty, "stop_tokens": self.stop_tokens}
        encoded = self.encode_prompt(prompt)[None]
        sample = generate(self.model, self.variables, encoded, tokens, window=window, keep_logits=False, **choices)
        drawn = np.asarray(sample.tokens[0]).tolist()
        return self.decode(list(itertools.takewhile(lambda token: token not in self.stop_tokens, drawn)))


def load(config: RunConfig, folder: RunFolder | None) -> Run:
    """Loads the model that `config.eval` asks for. One that is only measured needs no folder."""
    step, params = subject_of(config).weights(folder, _here())
    tokenizer = (folder.tokenizer if folder else load_tokenizer)(config.data.tokenizer)
    return as_run(config, step, params, tokenizer, folder)


def load_base_model(name: str, dtype: str) -> Run:
    base = open_base_model(name)
    model = dataclasses.replace(base.model, dtype=cast(Any, dtype))
    try:
        if not base.tokenizer:
            raise RelposError(f"{name} has no tokenizer.json, so it takes and gives only token ids.")
        tokenizer = load_tokenizer(base.tokenizer).with_ends(base.ends["prime"])
    except RelposError as error:
        tokenizer = NoTokenizer(str(error))
    tokenizer = tokenizer.with_ends(**base.ends, starts_prompts=base.starts_prompts(base.ends["prime"]))
    variables, record = _free_of_our_mesh(weights.weights_to_measure(base, model, _here())), base.record
    files = functools.partial(base_files.read, record)
    return Run(build(model), variables, 0, record.lengths, tokenizer, record.revision, files)


def as_run(config: RunConfig, step: int, params: Params, tokenizer: Tokenizer, folder: RunFolder | None) -> Run:
    anywhere = build(dataclasses.replace(config.eval_model, backend="auto"))  # It may have trained on other hardware.
    data, revision = config.data, config.origin.revision if config.origin else None
    tokenizer = tokenizer.with_ends(data.prime, stops_of(data.task) or data.eos, subject_of(config).starts_prompts())
    files = functools.partial(base_files.read, config.origin, folder.path if folder else None)
    return Run(anywhere, _free_of_our_mesh(params), step, config.trained_lengths, tokenizer, revision, files)


def _here() -> Mesh:
    return one_device(jax.local_devices()[0])


def _free_of_our_mesh(params: Params) -> dict[str, Params]:
    """Copies the weights so that they work under any mesh. Each is deleted in turn, so none is there twice."""

    def copy(x: jax.Array) -> jax.Array:
        on_the_host = np.array(x)
        x.delete()
        return jnp.asarray(on_the_host)

    return {"params": jax.tree.map(copy, params)}
