"""A causal Transformer language model with explicit memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from relpos_jax import options
from relpos_jax.arrays import Activations, Logits, Params, TokenMask, Tokens, Variables
from relpos_jax.attention.masks import make_mask
from relpos_jax.model.attention import Positions
from relpos_jax.model.blocks import Layer, LayerMemory, Masks, Norm
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.dropout import RandomKeys, drop
from relpos_jax.model.input_checks import check_state, check_tokens
from relpos_jax.model.key_shift import find_previous
from relpos_jax.model.kv_cache import Cache, CacheWithFeatures, RingCache, State, empty_cache
from relpos_jax.model.layer_scan import pick, scan_over_layers, stack
from relpos_jax.model.loss import Head, TokenLosses
from relpos_jax.model.memory import Memory, after_segment, segment_mask
from relpos_jax.schemes.base import Scheme
from relpos_jax.schemes.binding import BoundScheme, declare, parameter_names


class BoundPositions(NamedTuple):
    """The scheme that acts on the embeddings, if there is one, and each layer's."""

    absolute: BoundScheme | None
    layers: list[Positions]

    def given(self, **facts: object) -> "BoundPositions":
        layers = [each._replace(scheme=each.scheme.given(**facts)) for each in self.layers]
        return BoundPositions(self.absolute and self.absolute.given(**facts), layers)


class Transformer(nn.Module):
    """Maps a segment of tokens and a memory to next-token logits and the next memory.

    The schemes' parameters are under `positions_<layer>` and `positions_shared`. A scheme that only `layers` names
    shares its own under `positions_shared_<its first layer>`. No other parameter's name
    or initial value depends on a scheme.
    """

    config: ModelConfig

    def __post_init__(self) -> None:
        options.check_fields(self)
        super().__post_init__()

    def __call__(
        self,
        tokens: Tokens,
        memory: State | None = None,
        document_ids: Tokens | None = None,
        token_mask: TokenMask | None = None,
        deterministic: bool = True,
        *,
        positions: BoundPositions | None = None,
    ) -> tuple[Logits, State]:
        """Runs one segment.

        Args:
            memory: The state from the segment before. The same type comes back; None is an empty `Memory`.
            document_ids: A document is a run of equal ids. None continues the current one.
            token_mask: False at padding, which keeps its position but is never attended to.
            deterministic: False turns on dropout and a scheme's own draws, using the "dropout" random stream.
            positions: From `bind_positions`, so that a scan builds the schemes' tables only once.
        """
        head, memory = self.head(tokens, memory, document_ids, token_mask, deterministic, positions=positions)
        return head.logits(), memory

    def token_losses(
        self, tokens: Tokens, targets: Tokens, *arguments: Any, **options: Any
    ) -> tuple[TokenLosses, State]:
        """Each target's loss, without ever holding all the logits. The other arguments are those of `head`."""
        head, memory = self.head(tokens, *arguments, **options)
        return head.losses(targets), memory

    @nn.nowrap
    def init_memory(self, batch_size: int) -> Memory:
        """An empty `Memory`, for training."""
        batch_size = options.convert(batch_size, options.Count, "batch_size")
        return Memory.empty(self.config, batch_size, self.config.memory_slots)

    @nn.nowrap
    def init_cache(self, batch_size: int) -> Cache | CacheWithFeatures:
        """An empty KV cache, for evaluation and generation. It also holds any features that a scheme reads."""
        batch_size = options.convert(batch_size, options.Count, "batch_size")
        return empty_cache(self.config, batch_size, self.config.memory_slots)

    @nn.nowrap
    def init_stream(self, batch_size: int, longest_segment: int) -> RingCache:
        """The state that our own evaluation and generation carry."""
        return RingCache.empty(self.config, batch_size, longest_segment)

    @nn.nowrap
    def for_segments(self, variables: Variables, length: int) -> Callable[..., tuple[Any, Any]]:
        """`apply` for segments of `length` after a full memory, with the schemes' tables built now."""
        positions = self.apply(variables, length, self.config.memory_length + length, method="bind_positions")
        return functools.partial(self.apply, variables, positions=positions)

    @nn.compact
    def head(
        self,
        tokens: Tokens,
        memory: State | None = None,
        document_ids: Tokens | None = None,
        token_mask: TokenMask | None = None,
        deterministic: bool = True,
        *,
        positions: BoundPositions | None = None,
        text_length: Array | None = None,
        window: Array | None = None,
    ) -> tuple[Head, State]:
        """The forward pass, up to the last product.

        Args:
            text_length: It leaves out padding, for a scaling to follow.
            window: Narrows every layer's. It may be traced, so that one program serves many windows.
        """
        config = self.config
        self.check_inputs(tokens, memory, document_ids, token_mask)
        batch, length = tokens.shape
        if memory is None:
            memory = Memory.empty(config, batch, 0)
        if document_ids is not None:
            document_ids = jnp.asarray(document_ids).astype(jnp.int32)
        mask = segment_mask(config, memory, length, token_mask, document_ids)
        if window is not None:
            mask = mask.narrowed(window)

        draws = not deterministic and (config.has_dropout or self.has_rng("dropout"))
        keys = RandomKeys.split(self.make_rng("dropout") if draws else None, config)
        positions = positions or self.bind_positions(length, mask.key_length)
        positions = positions.given(key=keys.schemes, deterministic=deterministic, text_length=text_length)

        embedding = self._embedding("embedding")
        x = self._embed(embedding, tokens, token_mask, document_ids, positions.absolute)
        x = drop(x, config.dropout, keys.embeddings)

        has_previous = find_previous(mask, memory.valid[:, :1], config.sink_slots) if config.key_shift else None
        x, layers = self._layers(x, memory.layers, positions.layers, Masks(mask, has_previous), keys.layers)

        x = Norm(config, name="final_norm").at_the_end(x)
        x = drop(x, config.dropout, keys.output)
        unembedding = embedding if config.tie_embeddings else self._embedding("unembedding")
        bias = None
        if config.logit_bias:
            bias = self.param("logit_bias", nn.initializers.zeros, (config.vocab_size,), jnp.float32)
        return Head(x, unembedding, bias), after_segment(config, memory, layers, mask, document_ids)

    @nn.compact
    def bind_positions(self, query_length: int, key_length: int) -> BoundPositions:
        """The schemes with their offset terms."""
        config = self.config

        def declared(scheme: Scheme, owner: str, names: list[str]) -> Params:
            return _SchemeParameters(config, config.schemes.index(scheme), name=owner)(names)

        names = {scheme: parameter_names(scheme, config.context(1, 1)) for scheme in config.schemes}
        shared = {
            scheme: declared(scheme, owner_of_shared(config, scheme), once) for scheme, (once, _) in names.items()
        }

        layers: list[Positions] = []
        for i in range(config.num_layers):
            scheme = config.layer(i).scheme
            _, per_layer = names[scheme]
            if i >= len(config.period) and not per_layer:
                layers.append(layers[i - len(config.period)])
                continue
            own = declared(scheme, f"positions_{i}", per_layer)
            context = config.context(query_length, key_length, i)
            layers.append(Positions.of(BoundScheme(shared[scheme] | own, scheme, context)))

        if config.is_relative:
            return BoundPositions(None, layers)
        return BoundPositions(BoundScheme(shared[config.scheme], config.scheme, layers[0].scheme.context), layers)

    @nn.nowrap
    def check_inputs(
        self, tokens: Tokens, memory: State | None, document_ids: Tokens | None, token_mask: TokenMask | None
    ) -> None:
        """Refuses wrong shapes and, where their values are known, token ids outside the vocabulary."""
        check_tokens(self.config, tokens, document_ids, token_mask)
        if memory is not None:
            check_state(memory, self.config, len(tokens))

    @nn.nowrap
    def _embedding(self, name: str) -> Float[Array, "V E"]:
        config = self.config
        draw = nn.initializers.normal(config.init_std or config.d_model**-0.5)
        return self.param(name, draw, (config.vocab_size, config.d_model))

    @nn.nowrap
    def _embed(
        self,
        embedding: Float[Array, "V E"],
        tokens: Tokens,
        token_mask: TokenMask | None,
        document_ids: Tokens | None,
        absolute: BoundScheme | None,
    ) -> Activations:
        config, (batch, length) = self.config, tokens.shape
        x = _look_up(embedding, tokens, token_mask)
        if config.scale_embeddings:
            x *= config.d_model**0.5
        if absolute is not None:
            in_the_segment = make_mask(batch, length, length, causal=True, document_ids=document_ids)
            x = absolute.given(mask=in_the_segment).embed(x)
        x = x.astype(config.dtype)
        return Norm(config, name="embedding_norm")(x) if config.embedding_norm else x

    @nn.nowrap
    def _layers(
        self, x: Activations, memory: PyTree, positions: list[Positions], masks: Masks, keys: list[Array | None]
    ) -> tuple[Activations, PyTree]:
        """Runs every layer. With `scan_layers`, a scan runs whole repeats of their pattern, and the rest follow."""
        config = self.config
        make_layer = nn.remat(Layer) if config.remat else Layer
        names = [f"layer_{i}" for i in range(config.num_layers)]

        def run_in_turn(x: Activations, memories: dict[int, LayerMemory]) -> tuple[Activations, list[LayerMemory]]:
            afterwards = []
            for i, own in memories.items():
                x, own = make_layer(config, name=names[i])(x, own, positions[i], masks, keys[i])
                afterwards.append(own)
            return x, afterwards

        if isinstance(memory, list):  # A scan would stack the ring buffers, which copies them at every token.
            return run_in_turn(x, dict(enumerate(memory)))

        def run_one(x: Activations, memory: LayerMemory, layer: PyTree) -> tuple[Activations, LayerMemory]:
            weights, positions, key = layer
            return make_layer(config, parent=None).bind({"params": weights})(x, memory, positions, masks, key)

        remembered: list[LayerMemory] = []
        scanned = 0
        if config.scan_layers and not self.is_initializing() and not self.is_mutable_collection("intermediates"):
            scanned = config.num_layers - config.num_layers % len(config.period)
            weights: list[Params] = [self.get_variable("params", name) for name in names]
            layers = list(zip(weights, positions, keys, strict=True))[:scanned]
            x, afterwards = scan_over_layers(run_one, x, memory, layers, len(config.period))
            remembered.append(afterwards)

        x, unrolled = run_in_turn(x, {i: pick(memory, i) for i in range(scanned, config.num_layers)})
        if unrolled:
            remembered.append(stack(unrolled))
        return x, jax.tree.map(lambda *each: jnp.concatenate(each), *remembered)


def owner_of_shared(config: ModelConfig, scheme: Scheme) -> str:
    """The name under which the layers share this scheme's parameters."""
    if scheme == config.scheme:
        return "positions_shared"
    return f"positions_shared_{[each.scheme for each in config.period].index(scheme)}"


class _SchemeParameters(nn.Module):
    config: ModelConfig
    index: int  # In `config.schemes`. As a field, the scheme itself would become a live submodule.

    @nn.compact
    def __call__(self, names: list[str]) -> Params:
        return declare(self, self.config.schemes[self.index], self.config.context(1, 1), names)


def _look_up(embedding: Float[Array, "V E"], tokens: Tokens, token_mask: TokenMask | None) -> Activations:
    """Under jit a bad id cannot be refused. It gives NaN, where indexing would wrap a negative one."""
    ids = jnp.asarray(tokens, jnp.int32)
    if token_mask is not None:
        ids = jnp.where(token_mask, ids, 0)
    rows = jnp.asarray(embedding).at[ids].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
    return rows.astype(jnp.promote_types(rows.dtype, jnp.float32))
