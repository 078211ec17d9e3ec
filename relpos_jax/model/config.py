"""The Transformer's options."""

import dataclasses
import functools
from typing import Annotated, Literal, NamedTuple, Self

from relpos_jax.attention.dispatch import BackendName
from relpos_jax.errors import RelposError
from relpos_jax.options import NOT_EMPTY, Checked, Count, Natural, Positive, Rate, Width, at_most
from relpos_jax.schemes.base import Scheme, make_scheme, title
from relpos_jax.schemes.binding import Survey, survey
from relpos_jax.schemes.context import Context
from relpos_jax.scopes import Scope, made_setting, setting

DEFAULT_SCHEME = "xl"
TRANSFORMER = "transformer"

Activation = Literal["relu", "gelu", "exact_gelu", "silu"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerConfig(Checked):
    """An entry of `ModelConfig.layers`. What it leaves out is the model's. A `window` of None is no window."""

    scheme: Scheme | Literal["model"] = "model"  # Not None, which a config spells like the kind "none".
    window: Count | Literal["model"] | None = "model"


class Attends(NamedTuple):
    """The scheme and the window of one layer."""

    scheme: Scheme
    window: int | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Checked):
    """A causal Transformer language model.

    Attributes:
        architecture: The kind under which a model of your own is registered, for the lab to use in place of ours.
        head_dim: The default is `d_model / num_heads`.
        num_kv_heads: Heads of keys and values, each serving a group of query heads. The default is `num_heads`.
        d_ff: The feed-forward width. The default is 4 x `d_model`.
        memory_length: How many earlier tokens each layer remembers from one segment to the next.
        window: The most keys that a query sees, its own included.
        sinks: How many of those keys are the document's first tokens, however far back they lie.
        layers: A pattern that repeats over the depth. Each entry may set `scheme` and `window`.
        clip_qkv: The largest size of any element of q, k and v.
        qk_norm: An RMS norm with a learned scale on q and k, before the scheme sees them. It acts on each head alone,
            unless it is "across_heads".
        key_shift: Mix each key with the one before it in its document, before the scheme sees it.
        scale: Multiplies q . k. The default is 1 / sqrt(head size).
        norm: "pre" normalises each sublayer's input, "output" its output, and "sandwich" both. Those three also
            normalise the final output. "post" normalises each residual sum.
        norm_bias: Whether a layer norm has a bias. An RMS norm never has.
        embedding_norm: Normalise the embeddings too.
        parallel_residual: Attention and the feed-forward network both read the layer's input.
        activation: "gelu" is the approximation by tanh.
        gated: The activation of a second projection multiplies the hidden layer, as in SwiGLU.
        scale_embeddings: Multiply them by sqrt(`d_model`).
        init_std: Draw the embeddings and the matrices as GPT-2 does, from a normal of this standard deviation.
        dropout: The rate on the embeddings, each sublayer's output, the hidden layer and the final output.
        attention_dropout: The rate on the attention weights.
        dtype: Of the activations and the memory, and of the matrices of a base model that is only measured.
        remat: Recompute each layer in the backward pass, to save memory.
        scan_layers: Compile one period of `layers` and loop over it. Like `remat`, it changes no parameter or result.
    """

    scheme: Scheme = made_setting(lambda: make_scheme(DEFAULT_SCHEME), Scope.WEIGHTS_AND_USE)
    architecture: str = setting(TRANSFORMER, Scope.WEIGHTS)
    vocab_size: Count = setting(256, Scope.WEIGHTS)
    num_layers: Annotated[Count, at_most(1024)] = setting(2, Scope.WEIGHTS)
    d_model: Width = setting(64, Scope.WEIGHTS)
    num_heads: Width = setting(4, Scope.WEIGHTS)
    head_dim: Width | None = setting(None, Scope.WEIGHTS)
    num_kv_heads: Width | None = setting(None, Scope.WEIGHTS)
    d_ff: Count | None = setting(None, Scope.WEIGHTS)
    memory_length: Natural = setting(0, Scope.WEIGHTS_AND_USE)
    window: Count | None = setting(None, Scope.WEIGHTS_AND_USE)
    sinks: Annotated[Natural, at_most(256)] = setting(0, Scope.WEIGHTS_AND_USE)
    layers: Annotated[tuple[LayerConfig, ...], NOT_EMPTY] | None = setting(None, Scope.WEIGHTS_AND_USE)
    scale: Positive | None = setting(None, Scope.WEIGHTS_AND_USE)
    clip_qkv: Positive | None = setting(None, Scope.WEIGHTS)
    qk_norm: bool | Literal["across_heads"] = setting(False, Scope.WEIGHTS)
    key_shift: bool = setting(False, Scope.WEIGHTS)
    norm: Literal["pre", "post", "output", "sandwich"] = setting("pre", Scope.WEIGHTS)
    norm_type: Literal["layer", "rms"] = setting("layer", Scope.WEIGHTS)
    norm_bias: bool = setting(True, Scope.WEIGHTS)
    norm_epsilon: Positive = setting(1e-5, Scope.WEIGHTS)
    embedding_norm: bool = setting(False, Scope.WEIGHTS)
    parallel_residual: bool = setting(False, Scope.WEIGHTS)
    activation: Activation = setting("relu", Scope.WEIGHTS)
    gated: bool = setting(False, Scope.WEIGHTS)
    qkv_bias: bool = setting(False, Scope.WEIGHTS)
    out_bias: bool = setting(False, Scope.WEIGHTS)
    ff_bias: bool = setting(True, Scope.WEIGHTS)
    logit_bias: bool = setting(True, Scope.WEIGHTS)
    tie_embeddings: bool = setting(True, Scope.WEIGHTS)
    scale_embeddings: bool = setting(True, Scope.WEIGHTS)
    init_std: Positive | None = setting(None, Scope.WEIGHTS)
    dropout: Rate = setting(0.0, Scope.WEIGHTS)
    attention_dropout: Rate = setting(0.0, Scope.WEIGHTS)
    dtype: Literal["float32", "bfloat16"] = setting("float32", Scope.WEIGHTS_AND_USE)
    backend: BackendName = setting("auto", Scope.SPEED)
    remat: bool = setting(False, Scope.SPEED)
    scan_layers: bool = setting(False, Scope.SPEED)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_dim is None and self.d_model % self.num_heads:
            raise RelposError(
                f"d_model ({self.d_model}) must be a multiple of num_heads ({self.num_heads}), unless head_dim is set."
            )
        if self.num_heads % self.kv_heads:
            raise RelposError(f"num_heads ({self.num_heads}) must be a multiple of num_kv_heads ({self.kv_heads}).")
        if self.parallel_residual and self.norm != "pre":
            raise RelposError('parallel_residual has one sum for both sublayers, so it needs norm = "pre".')
        if self.norm_type == "rms" and not self.norm_bias:
            raise RelposError("norm_bias has no effect, since an RMS norm has no bias.")
        object.__setattr__(self, "scheme", self.scheme.clone(name=None))
        self._check_layers()
        self._check_sinks()
        for scheme in self.schemes:
            if self.memory_length and not scheme.allows_memory:
                raise RelposError(f"{title(type(scheme))} has new positions in each call, so memory_length must be 0.")
            scheme.check_backend(self.backend)
            self.survey(scheme)  # Refuses a scheme that does not fit these heads.

    def _check_layers(self) -> None:
        if len(self.period) > self.num_layers:
            raise RelposError(f"layers has {len(self.period)} entries, but num_layers is {self.num_layers}.")
        for layer in self.layers or ():
            if layer.scheme != "model" and not layer.scheme.is_relative():
                name = type(layer.scheme).__name__
                raise RelposError(f"{name} acts on the embeddings, so it can be the model's scheme, but not a layer's.")

    def _check_sinks(self) -> None:
        if not self.sinks:
            return
        if not self.is_relative:
            raise RelposError("Attention sinks need a relative scheme. Set model.sinks = 0.")
        for scheme, window in self.period:
            hooks = ("transform_far", "read_inputs", "bias_keys", "rewrite_scores")
            needs_every_key = any(map(scheme.overrides, hooks)) or self.survey(scheme).reads & {"tokens", "positions"}
            if window is not None and (needs_every_key or not scheme.allows_memory):
                raise RelposError(f"{title(type(scheme))} does not support attention sinks. Set model.sinks = 0.")
            if window is not None and window <= self.sinks:
                raise RelposError(
                    f"A window ({window}) counts the sinks ({self.sinks}) and the query, so must be larger."
                )
        if 0 < self.memory_length < self.sinks:
            raise RelposError(f"memory_length ({self.memory_length}) has no room for {self.sinks} sinks.")

    @property
    def head_size(self) -> int:
        return self.head_dim or self.d_model // self.num_heads

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def ff_width(self) -> int:
        return self.d_ff or 4 * self.d_model

    @property
    def has_dropout(self) -> bool:
        return bool(self.dropout or self.attention_dropout)

    @property
    def memory_slots(self) -> int:
        """Under `key_shift`, one more holds the token before the oldest that is remembered."""
        return self.memory_length + (self.key_shift and self.memory_length > 0)

    @property
    def sink_slots(self) -> int:
        return min(self.sinks, self.memory_length)

    @property
    def embedding_size(self) -> float:
        """Returns the root mean square of an untrained embedding, after any scaling."""
        if self.init_std is None:
            return 1.0 if self.scale_embeddings else self.d_model**-0.5
        return self.init_std * (self.d_model**0.5 if self.scale_embeddings else 1)

    @property
    def is_a_transformer(self) -> bool:
        return self.architecture == TRANSFORMER

    @functools.cached_property
    def period(self) -> tuple[Attends, ...]:
        """Returns `layers`, with nothing left out."""

        def filled_in(layer: LayerConfig) -> Attends:
            scheme = self.scheme if layer.scheme == "model" else layer.scheme.clone(name=None)
            return Attends(scheme, self.window if layer.window == "model" else layer.window)

        return tuple(map(filled_in, self.layers or [LayerConfig()]))

    def layer(self, index: int) -> Attends:
        return self.period[index % len(self.period)]

    @property
    def is_relative(self) -> bool:
        return self.scheme.is_relative()

    @property
    def allows_memory(self) -> bool:
        return all(scheme.allows_memory for scheme in self.schemes)

    @property
    def reads_any_length(self) -> bool:
        return self.is_relative and self.allows_memory

    @property
    def follows_the_length(self) -> bool:
        """Returns whether every logit may depend on how long the text is, as under dynamic NTK scaling."""
        return any(each.follows_the_length for scheme in self.schemes if (each := scheme.rope_scaling()))

    def survey(self, scheme: Scheme) -> Survey:
        return survey(scheme, self.context(1, 1))

    @property
    def reads(self) -> frozenset[str]:
        """Returns the names of the traced facts in a `Context` that any scheme reads."""
        return frozenset().union(*(self.survey(scheme).reads for scheme in self.schemes))

    @property
    def reads_tokens(self) -> bool:
        """Returns whether a scheme reads the tokens or their true positions, which the state then has to keep."""
        return bool(self.reads & {"tokens", "positions"})

    def longest_segment(self, trained: int) -> int | None:
        """Returns the longest segment that all its schemes allow, after training on segments of `trained`."""
        return min(filter(None, (scheme.longest_segment(trained) for scheme in self.schemes)), default=None)

    @property
    def schemes(self) -> list[Scheme]:
        """Lists each scheme that is in use, once."""
        on_the_embeddings = [] if self.is_relative else [self.scheme]
        return list(dict.fromkeys([*on_the_embeddings, *(each.scheme for each in self.period)]))

    @property
    def kind(self) -> str:
        """Names the schemes, as "rope" or for a hybrid "rope+none"."""
        return "+".join(dict.fromkeys(scheme.kind for scheme in self.schemes))

    @property
    def has_window(self) -> bool:
        return any(each.window for each in self.period)

    @property
    def widest_window(self) -> int | None:
        windows = [each.window for each in self.period]
        return None if None in windows else max(filter(None, windows))

    def most_keys(self, available: int) -> int:
        """Returns the most keys that any layer lets a query see."""
        return min(available, self.widest_window or available)

    def with_widest_window(self, window: int) -> Self:
        """The layers that see furthest get `window`. A hybrid's local layers keep their own, if that is narrower."""
        if self.layers is None:
            return dataclasses.replace(self, window=window)
        windows = [window if own == self.widest_window else min(own or window, window) for _, own in self.period]
        layers = tuple(dataclasses.replace(each, window=own) for each, own in zip(self.layers, windows, strict=True))
        return dataclasses.replace(self, layers=layers)

    def streaming(self, window: int, memory_length: int) -> Self:
        """Returns the config with this memory, and with no layer's window wider than `window`."""
        layers = None
        if self.layers is not None:
            pairs = zip(self.layers, self.period, strict=True)
            layers = tuple(dataclasses.replace(each, window=min(own or window, window)) for each, (_, own) in pairs)
        return dataclasses.replace(
            self,
            window=min(self.window or window, window),
            layers=layers,
            memory_length=memory_length,
            sinks=min(self.sinks, window - 1, memory_length),  # Any fewer keys than that are all in view anyway.
        )

    def context(self, query_length: int, key_length: int, layer: int = 0) -> Context:
        return Context(
            query_length=query_length,
            key_length=key_length,
            num_heads=self.num_heads,
            head_dim=self.head_size,
            d_model=self.d_model,
            scale=self.scale or self.head_size**-0.5,
            causal=True,
            window=self.layer(layer).window,
            embedding_size=self.embedding_size,
        )
