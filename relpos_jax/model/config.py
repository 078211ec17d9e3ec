"""The Transformer's options."""

import dataclasses
from typing import Annotated, Literal

from relpos_jax.attention.backends import BackendName
from relpos_jax.bearings import Bearing, made_setting, setting
from relpos_jax.errors import RelposError
from relpos_jax.options import Checked, Count, Natural, Positive, Rate, Width, at_most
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

    scheme: Scheme = made_setting(lambda: make_scheme(DEFAULT_SCHEME), Bearing.WEIGHTS_AND_USE)
    vocab_size: Count = setting(256, Bearing.WEIGHTS)
    num_layers: Annotated[Count, at_most(1024)] = setting(2, Bearing.WEIGHTS)
    d_model: Width = setting(64, Bearing.WEIGHTS)
    num_heads: Width = setting(4, Bearing.WEIGHTS)
    head_dim: Width | None = setting(None, Bearing.WEIGHTS)
    d_ff: Count | None = setting(None, Bearing.WEIGHTS)
    memory_length: Natural = setting(0, Bearing.WEIGHTS_AND_USE)
    window: Count | None = setting(None, Bearing.WEIGHTS_AND_USE)
    scale: Positive | None = setting(None, Bearing.WEIGHTS_AND_USE)
    norm: Literal["pre", "post"] = setting("pre", Bearing.WEIGHTS)
    activation: Literal["relu", "gelu"] = setting("relu", Bearing.WEIGHTS)
    tie_embeddings: bool = setting(True, Bearing.WEIGHTS)
    dropout: Rate = setting(0.0, Bearing.WEIGHTS)
    attention_dropout: Rate = setting(0.0, Bearing.WEIGHTS)
    dtype: Literal["float32", "bfloat16"] = setting("float32", Bearing.WEIGHTS_AND_USE)
    backend: BackendName = setting("auto", Bearing.SPEED)
    remat: bool = setting(False, Bearing.SPEED)
    scan_layers: bool = setting(False, Bearing.SPEED)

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
