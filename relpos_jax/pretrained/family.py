"""Describes a family of models. The same tables serve loading and export."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from flax.traverse_util import flatten_dict

from relpos_jax import options
from relpos_jax.errors import unknown
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.weights import weight_shapes
from relpos_jax.pretrained.stored import Options

Json = dict[str, Any]

# This maps their names to ours. The first for each of ours is the one that export writes.
_ACTIVATIONS = {"relu": "relu", "gelu": "exact_gelu", "silu": "silu", "swish": "silu"}
_ACTIVATIONS |= {"gelu_pytorch_tanh": "gelu", "gelu_new": "gelu", "gelu_fast": "gelu"}

# This maps the endings of our weights' names to theirs. A table of embeddings has none.
_ENDINGS = {"": ".weight", "/kernel": ".weight", "/scale": ".weight", "/bias": ".bias"}


class Option(NamedTuple):
    """An option has its spellings in config.json, separated by spaces, and its default in transformers."""

    names: str
    default: object


class Link(NamedTuple):
    """Links one of their tensors to the weights of ours that it holds.

    Attributes:
        ours: A fused projection holds several, and its outputs are those of each in turn, `groups` times over.
        plus: Ours is theirs plus this.
    """

    theirs: str
    ours: tuple[str, ...]
    is_transposed: bool = False
    groups: int = 1
    plus: float = 0.0


class Positions(NamedTuple):
    """Holds the fields of `ModelConfig` that no single option gives, and the length that the model was made for.

    `is_stretched` says that the length has the factor of RoPE's scaling in it, though the scaling does not show that.
    """

    fields: Json
    length: int
    is_stretched: bool = False


class Family(NamedTuple):
    """Says what the options and the tensors of one family of models mean.

    Attributes:
        architecture: Its class in transformers.
        prefix: Starts the name of each tensor but the head, unless the model was saved without that.
        table: For each field of `ModelConfig`, the `Option` that gives it, or the value that it always has.
        read_positions: Reads the other fields, given config.json and those from `table`.
        write_positions: Writes those fields, given the model and its length.
        names: Their name for each of our modules but the head, with {} for a layer's number. The embedding is first.
            Several of ours, separated by spaces, are one fused projection there.
        heads: The head's names. Export writes the first.
        ignored: Patterns of tensors that hold no weights, such as a causal mask.
        inputs_first: Whether a matrix is stored as [inputs, outputs], and not the other way as PyTorch has it.
        fuses_by_head: Whether a fused projection has q, k and v for one head after another.
        norm_offset: A norm multiplies by its weight plus this.
        keeps_tokenizer: Says, given a tokenizer.json's text, whether transformers follows it for this family.
    """

    architecture: str
    prefix: str
    table: Mapping[str, object]
    read_positions: Callable[[Options, Json], Positions]
    write_positions: Callable[[ModelConfig, int], Json]
    names: Mapping[str, str]
    heads: tuple[str, ...] = ("lm_head.weight",)
    ignored: tuple[str, ...] = ()
    inputs_first: bool = False
    fuses_by_head: bool = False
    norm_offset: float = 0.0
    keeps_tokenizer: Callable[[str], bool] = lambda _: True

    def read(self, given: Options) -> tuple[ModelConfig, Positions]:
        fields: Json = {"logit_bias": False, "scale_embeddings": False}
        for field, entry in self.table.items():
            fields[field] = _read_option(given, field, entry) if isinstance(entry, Option) else entry
        positions = self.read_positions(given, fields)
        return ModelConfig(**fields | positions.fields), positions

    def write(self, config: ModelConfig, length: int) -> Json:
        """Returns the config.json that is nearest to `config`. Reading it back shows how near that is."""
        ours = vars(config) | {"num_kv_heads": config.kv_heads, "head_dim": config.head_size, "d_ff": config.ff_width}
        ours["activation"] = next(name for name, own in _ACTIVATIONS.items() if own == config.activation)
        written: Json = {}
        for field, entry in self.table.items():
            if isinstance(entry, Option):  # Where one option gives several biases, any that we lack are zeros.
                name = entry.names.split()[0]
                written[name] = written.get(name) or ours[field]
        return written | self.write_positions(config, length)

    def links(self, config: ModelConfig) -> Iterator[Link]:
        """Yields a link for each weight that the model has, apart from its head."""
        weights = flatten_dict(weight_shapes(config), sep="/")
        for (modules, theirs), (ending, their_ending) in itertools.product(self.names.items(), _ENDINGS.items()):
            for i, layer in enumerate([f"layer_{i}/" for i in range(config.num_layers)] if "{}" in theirs else [""]):
                ours = tuple(layer + each + ending for each in modules.split())
                if ours[0] in weights:
                    is_transposed = ending == "/kernel" and not self.inputs_first
                    groups = config.num_heads if len(ours) > 1 and self.fuses_by_head else 1
                    plus = self.norm_offset if ending == "/scale" else 0.0
                    yield Link(theirs.format(i) + their_ending, ours, is_transposed, groups, plus)


def _read_option(given: Options, field: str, option: Option) -> object:
    if field != "activation":
        return given.get(option.names, options.schema(ModelConfig)[field], option.default)
    if (name := given.get(option.names, str, option.default)) not in _ACTIVATIONS:
        raise unknown(option.names, name, _ACTIVATIONS)
    return _ACTIVATIONS[name]
