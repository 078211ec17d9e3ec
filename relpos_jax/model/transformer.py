"""A causal Transformer language model with explicit memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from relpos_jax import options
from relpos_jax.arrays import Activations, Logits, Params, TokenMask, Tokens, Variables, check_array
from relpos_jax.attention.masks import make_mask
from relpos_jax.errors import RelposError
from relpos_jax.model.attention import Positions
from relpos_jax.model.blocks import Layer, LayerMemory, Masks, Norm, drop, fold
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.key_shift import find_previous
from relpos_jax.model.kv_cache import Cache, CacheWithFeatures, RingCache, empty_cache
from relpos_jax.model.loss import Head, TokenLosses
from relpos_jax.model.memory import Memory, after_segment, segment_mask
from relpos_jax.schemes.base import Scheme
from relpos_jax.schemes.binding import BoundScheme, declare, parameter_names

Tree = TypeVar("Tree")

State = Memory | Cache | CacheWithFeatures | RingCache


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
        has_dropout = config.dropout or config.attention_dropout
        drawn = self.make_rng("dropout") if not deterministic and (has_dropout or self.has_rng("dropout")) else None
        key = drawn if has_dropout else None
        positions = positions or self.bind_positions(length, mask.key_length)
        positions = positions.given(key=fold(drawn, config.num_layers + 2), deterministic=deterministic)
        positions = positions.given(text_length=text_length)

        embedding = self._embedding("embedding")
        x = _look_up(embedding, tokens, token_mask)
        if config.scale_embeddings:
            x *= config.d_model**0.5
        if positions.absolute is not None:
            in_the_segment = make_mask(batch, length, length, causal=True, document_ids=document_ids)
            x = positions.absolute.given(mask=in_the_segment).embed(x)
        x = x.astype(config.dtype)
        if config.embedding_norm:
            x = Norm(config, name="embedding_norm")(x)
        x = drop(x, config.dropout, fold(key, config.num_layers))

        has_previous = find_previous(mask, memory.valid[:, :1], config.sink_slots) if config.key_shift else None
        x, layers = self._layers(x, memory.layers, positions.layers, Masks(mask, has_previous), key)

        x = Norm(config, name="final_norm").at_the_end(x)
        x = drop(x, config.dropout, fold(key, config.num_layers + 1))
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
            _check_state(memory, self.config, len(tokens))

    @nn.nowrap
    def _embedding(self, name: str) -> Float[Array, "V E"]:
        config = self.config
        draw = nn.initializers.normal(config.init_std or config.d_model**-0.5)
        return self.param(name, draw, (config.vocab_size, config.d_model))

    @nn.nowrap
    def _layers(
        self, x: Activations, memory: PyTree, positions: list[Positions], masks: Masks, key: Array | None
    ) -> tuple[Activations, PyTree]:
        config = self.config
        make_layer = nn.remat(Layer) if config.remat else Layer
        names = [f"layer_{i}" for i in range(config.num_layers)]
        keys = [fold(key, i) for i in range(config.num_layers)]

        def run_in_turn(x: Activations, memories: dict[int, LayerMemory]) -> tuple[Activations, list[LayerMemory]]:
            afterwards = []
            for i, own in memories.items():
                x, own = make_layer(config, name=names[i])(x, own, positions[i], masks, keys[i])
                afterwards.append(own)
            return x, afterwards

        if isinstance(memory, list):  # A scan would stack the ring buffers, which copies them at every token.
            return run_in_turn(x, dict(enumerate(memory)))

        remembered: list[LayerMemory] = []
        scanned = 0
        if config.scan_layers and not self.is_initializing() and not self.is_mutable_collection("intermediates"):
            period = len(config.period)
            scanned = config.num_layers - config.num_layers % period

            def run_period(x: Activations, layers: list[_OfALayer]) -> tuple[Activations, list[LayerMemory]]:
                memories = []
                for params, memory, positions, key in layers:
                    x, memory = make_layer(config, parent=None).bind({"params": params})(
                        x, memory, positions, masks, key
                    )
                    memories.append(memory)
                return x, memories

            # The weights are stacked here and not in storage, so the parameter tree is the same.
            weights: list[Params] = [self.get_variable("params", name) for name in names]
            places = [slice(first, scanned, period) for first in range(period)]
            stacks = [
                (_stack(weights[at]), _pick(memory, at), _stack(positions[at]), _stack(keys[at])) for at in places
            ]
            x, memories = jax.lax.scan(run_period, x, stacks)
            remembered.append(jax.tree.map(_interleave, *memories))

        x, unrolled = run_in_turn(x, {i: _pick(memory, i) for i in range(scanned, config.num_layers)})
        if unrolled:
            remembered.append(_stack(unrolled))
        return x, jax.tree.map(lambda *each: jnp.concatenate(each), *remembered)


_OfALayer = tuple[Params, LayerMemory, Positions, Array | None]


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


def _interleave(*stacks: Array) -> Array:
    """One stack for each place in the period, as one stack of layers."""
    return jnp.stack(stacks, axis=1).reshape(len(stacks) * len(stacks[0]), *stacks[0].shape[1:])


def _stack(trees: list[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _pick(stacked: Tree, index: int | slice) -> Tree:
    return jax.tree.map(lambda x: x[index], stacked)


def _look_up(embedding: Float[Array, "V E"], tokens: Tokens, token_mask: TokenMask | None) -> Activations:
    """Under jit a bad id cannot be refused. It gives NaN, where indexing would wrap a negative one."""
    ids = jnp.asarray(tokens, jnp.int32)
    if token_mask is not None:
        ids = jnp.where(token_mask, ids, 0)
    rows = jnp.asarray(embedding).at[ids].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
    return rows.astype(jnp.promote_types(rows.dtype, jnp.float32))


def check_tokens(
    config: ModelConfig, tokens: Tokens, document_ids: Tokens | None, token_mask: TokenMask | None
) -> None:
    check_array("tokens", tokens, "integer", batch=None, length=None)
    batch, length = tokens.shape
    if batch == 0 or length == 0:
        raise RelposError(f"tokens is empty: its shape is {list(tokens.shape)}.")
    if document_ids is not None:
        check_array("document_ids", document_ids, "integer", batch=batch, length=length)
        if isinstance(document_ids, np.ndarray) and (document_ids != document_ids.astype(np.int32)).any():
            raise RelposError("document_ids must fit in int32.")
    if token_mask is not None:
        check_array("token_mask", token_mask, "boolean", batch=batch, length=length)
    if is_readable(tokens) and is_readable(token_mask):
        ids = np.asarray(tokens)
        if token_mask is not None:
            ids = ids[np.asarray(token_mask)]
        wrong = ids[(ids < 0) | (ids >= config.vocab_size)]
        if wrong.size:
            raise RelposError(f"tokens holds the id {wrong[0]}, but vocab_size is {config.vocab_size}.")


def _check_state(state: State, config: ModelConfig, batch: int) -> None:
    if isinstance(state, RingCache):
        return
    if not isinstance(state, State):
        raise RelposError(f"memory must be a Memory, a Cache or None, not {type(state).__name__}.")
    if not isinstance(state, Memory) and isinstance(state, CacheWithFeatures) != bool(config.feature_width):
        raise RelposError(f"This {type(state).__name__} is of a model with another scheme. Use model.init_cache.")
    slots = {"batch": batch, "memory_length": config.memory_slots}
    heads = {"num_kv_heads": config.kv_heads, "head_dim": config.head_size}
    axes = {"inputs": {"d_model": config.d_model}, "features": {"features": config.feature_width}}
    for name, array in list(state._asdict().items())[:-2]:
        own_axes = {"num_layers": config.num_layers} | slots | axes.get(name, heads)
        check_array(f"memory.{name}", array, "floating-point", **own_axes)
        if name != "features" and array.dtype != config.dtype:
            raise RelposError(f"memory.{name} is {array.dtype}, but the model's dtype is {config.dtype}.")
    check_array("memory.valid", state.valid, "boolean", **slots)
    check_array("memory.document_id", state.document_id, "integer", batch=batch)


def is_readable(x: object) -> bool:
    """Whether its values can be checked here and now."""
    return not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)
