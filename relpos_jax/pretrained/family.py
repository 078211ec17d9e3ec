"""What a family of models says about itself. The same tables serve loading and export."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from relpos_jax import options
from relpos_jax.errors import unknown
from relpos_jax.model.config import ModelConfig
from relpos_jax.pretrained.stored import Options

Json = dict[str, Any]

# Theirs to ours. The first for each of ours is the one that export writes.
_ACTIVATIONS = {"relu": "relu", "gelu": "exact_gelu", "silu": "silu", "swish": "silu"}
_ACTIVATIONS |= {"gelu_pytorch_tanh": "gelu", "gelu_new": "gelu", "gelu_fast": "gelu"}


class Option(NamedTuple):
    """Its spellings in config.json, separated by spaces, and its default in transformers."""

    names: str
    default: object


class Link(NamedTuple):
    """One of their tensors, and the weights of ours that it holds.

    Attributes:
        ours: Several if it is a fused projection, whose outputs are those of each in turn, `groups` times over.
        plus: Ours is theirs plus this.
    """

    theirs: str
    ours: tuple[str, ...]
    is_transposed: bool = False
    groups: int = 1
    plus: float = 0.0


class Positions(NamedTuple):
    """The fields of `ModelConfig` that no single option gives, and the length that the model was made for.

    `is_stretched` says that the length has the factor of RoPE's scaling in it, though the scaling does not show that.
    """

    fields: Json
    length: int
    is_stretched: bool = False


class Family(NamedTuple):
    """
    Attributes:
        architecture: Its class in transformers.
        prefix: Starts the name of each tensor but the head, unless the model was saved without that.
        table: For each field of `ModelConfig`, the `Option` that gives it, or the value that it always has.
        read_positions: Given config.json, and the fields from `table`.
        write_positions: The other way, given the model and its length.
        links: Of all tensors but the head.
        heads: The head's names. Export writes the first.
        ignored: Patterns of tensors that hold no weights, such as a causal mask.
        keeps_tokenizer: Given a tokenizer.json, whether transformers follows it for a model of this family.
    """

    architecture: str
    prefix: str
    table: Mapping[str, object]
    read_positions: Callable[[Options, Json], Positions]
    write_positions: Callable[[ModelConfig, int], Json]
    links: Callable[[ModelConfig], Iterator[Link]]
    heads: tuple[str, ...] = ("lm_head.weight",)
    ignored: tuple[str, ...] = ()
    keeps_tokenizer: Callable[[Json], bool] = lambda _: True

    def read(self, given: Options) -> tuple[ModelConfig, Positions]:
        fields: Json = {"logit_bias": False, "scale_embeddings": False}
        for field, entry in self.table.items():
            fields[field] = _read_option(given, field, entry) if isinstance(entry, Option) else entry
        positions = self.read_positions(given, fields)
        return ModelConfig(**fields | positions.fields), positions

    def write(self, config: ModelConfig, length: int) -> Json:
        """As near to `config` as it can say. Reading it back shows how near that is."""
        ours = vars(config) | {"num_kv_heads": config.kv_heads, "head_dim": config.head_size, "d_ff": config.ff_width}
        ours["activation"] = next(name for name, own in _ACTIVATIONS.items() if own == config.activation)
        written: Json = {}
        for field, entry in self.table.items():
            if isinstance(entry, Option):  # Where one option gives several biases, any that we lack are zeros.
                name = entry.names.split()[0]
                written[name] = written.get(name) or ours[field]
        return written | self.write_positions(config, length)


def _read_option(given: Options, field: str, option: Option) -> object:
    if field != "activation":
        return given.get(option.names, options.schema(ModelConfig)[field], option.default)
    if (name := given.get(option.names, str, option.default)) not in _ACTIVATIONS:
        raise unknown(option.names, name, _ACTIVATIONS)
    return _ACTIVATIONS[name]


def norm(ours: str, theirs: str, bias: bool = True, plus: float = 0.0) -> Iterator[Link]:
    yield Link(f"{theirs}.weight", (f"{ours}/scale",), plus=plus)
    if bias:
        yield Link(f"{theirs}.bias", (f"{ours}/bias",))


def linear(ours: str, theirs: str, bias: bool = True, inputs_first: bool = False) -> Iterator[Link]:
    """PyTorch stores a matrix as [outputs, inputs], unless `inputs_first`."""
    yield Link(f"{theirs}.weight", (f"{ours}/kernel",), is_transposed=not inputs_first)
    if bias:
        yield Link(f"{theirs}.bias", (f"{ours}/bias",))


def fused_qkv(layer: str, theirs: str, groups: int, bias: bool = True, inputs_first: bool = False) -> Iterator[Link]:
    for link in linear("", theirs, bias, inputs_first):
        yield link._replace(ours=tuple(f"{layer}/{x}{link.ours[0]}" for x in ("query", "key", "value")), groups=groups)
