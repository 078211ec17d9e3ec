"""The Transformer's options."""

import dataclasses
from typing import Literal

from relpos_jax.attention.backends import BackendName
from relpos_jax.errors import RelposError
from relpos_jax.options import Checked, Count, Natural, Positive, Rate
from relpos_jax.schemes.base import Context, Scheme, make_scheme
from relpos_jax.schemes.binding import parameter_names

DEFAULT_SCHEME = "xl"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Checked):
    """A causal Transformer language model.

    Attributes:
        head_dim: The default is `d_model / num_heads`.
        d_ff: The feed-forward width. The default is 4 x `d_model`.
        memory_length: How many earlier tokens each layer remembers from one segment to the next.
        window: The most keys that a query sees, its own included.
        scale: Multiplies q . k. The default is 1 / sqrt(head size).
        norm: "pre" normalises each sublayer's input and the final output; "post" each residual sum.
        dropout: The rate on the embeddings, each sublayer's output, the hidden layer and the final output.
        attention_dropout: The rate on the attention weights.
        dtype: Of the activations and the memory. Weights, softmax and logits are always float32.
        remat: Recompute each layer in the backward pass, to save memory.
        scan_layers: Compile one layer and loop over it. Like `remat`, it changes no parameter or result.
    """

    scheme: Scheme = dataclasses.field(default_factory=lambda: make_scheme(DEFAULT_SCHEME))
    vocab_size: Count = 256
    num_layers: Count = 2
    d_model: Count = 64
    num_heads: Count = 4
    head_dim: Count | None = None
    d_ff: Count | None = None
    memory_length: Natural = 0
    window: Count | None = None
    scale: Positive | None = None
    norm: Literal["pre", "post"] = "pre"
    activation: Literal["relu", "gelu"] = "relu"
    tie_embeddings: bool = True
    dropout: Rate = 0.0
    attention_dropout: Rate = 0.0
    dtype: Literal["float32", "bfloat16"] = "float32"
    backend: BackendName = "auto"
    remat: bool = False
    scan_layers: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_dim is None and self.d_model % self.num_heads:
            raise RelposError(
                f"d_model ({self.d_model}) must be a multiple of num_heads ({self.num_heads}), unless head_dim is set."
            )
        object.__setattr__(self, "scheme", self.scheme.clone(name=None))
        parameter_names(self.scheme, self.context(1, 1))  # Refuses a scheme that does not fit these heads.

    @property
    def head_size(self) -> int:
        return self.head_dim or self.d_model // self.num_heads

    def context(self, query_length: int, key_length: int) -> Context:
        return Context(
            query_length=query_length,
            key_length=key_length,
            num_heads=self.num_heads,
            head_dim=self.head_size,
            d_model=self.d_model,
            scale=self.scale or self.head_size**-0.5,
            causal=True,
            window=self.window,
        )
