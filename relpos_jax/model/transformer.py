"""A causal Transformer language model with explicit memory."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, PyTree

from relpos_jax import options
from relpos_jax.arrays import Activations, Logits, Params, TokenMask, Tokens, Variables
from relpos_jax.attention import callers_mesh
from relpos_jax.attention.masks import Mask, make_mask
from relpos_jax.attention.sharding import varying_alike
from relpos_jax.errors import RelposError
from relpos_jax.model.blocks import Layer, LayerMemory, Norm
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.context_axis import by_token
from relpos_jax.model.dropout import RandomKeys, drop
from relpos_jax.model.input_checks import check_tokens
from relpos_jax.model.key_shift import HasPrevious, find_previous
from relpos_jax.model.layer_scan import pick, scan_over_layers, stack
from relpos_jax.model.loss import Readout, TokenLosses
from relpos_jax.model.state import (
    AnyState,
    State,
    check_state,
    empty_cache,
    empty_memory,
    empty_stream,
    handed_back,
    taken_in,
)
from relpos_jax.schemes.base import Scheme
from relpos_jax.schemes.binding import BoundScheme, declare
from relpos_jax.schemes.context import ByKey


class BoundSchemes(NamedTuple):
    """The scheme that acts on the embeddings, if there is one, and each layer's."""

    absolute: BoundScheme | None
    layers: list[BoundScheme]

    def given(self, **facts: object) -> "BoundSchemes":
        return BoundSchemes(self.absolute and self.absolute.given(**facts), [x.given(**facts) for x in self.layers])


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
        memory: AnyState | None = None,
        document_ids: Tokens | None = None,
        token_mask: TokenMask | None = None,
        deterministic: bool = True,
        *,
        schemes: BoundSchemes | None = None,
    ) -> tuple[Logits, AnyState]:
        """Runs one segment.

        Args:
            memory: The state from the segment before. The same type comes back; None is an empty `Memory`.
            document_ids: A document is a run of equal ids. None continues the current one.
            token_mask: False at padding, which keeps its position but is never attended to.
            deterministic: False turns on dropout and a scheme's own draws, using the "dropout" random stream.
            schemes: They come from `bind_schemes`, so that a scan builds the schemes' tables only once.
        """

        def to_logits(self: Transformer, arrays: PyTree, schemes: BoundSchemes | None) -> tuple[Logits, AnyState]:
            readout, memory = self.forward(**arrays, deterministic=deterministic, schemes=schemes)
            return readout.logits(), memory

        arrays = {"tokens": tokens, "memory": memory, "document_ids": document_ids, "token_mask": token_mask}
        return callers_mesh.run_method(self, to_logits, tokens, specs_of_results(tokens, memory), arrays, schemes)

    def token_losses(
        self, tokens: Tokens, targets: Tokens, *arguments: Any, **options: Any
    ) -> tuple[TokenLosses, AnyState]:
        """Returns each target's loss, and never holds all the logits. The other arguments are those of `forward`."""

        def to_losses(self: Transformer, tokens: Tokens, targets: Tokens, arguments: Any, options: Any) -> Any:
            readout, memory = self.forward(tokens, *arguments, **options)
            return readout.losses(targets), memory

        specs = specs_of_results(tokens, arguments[0] if arguments else options.get("memory"))
        return callers_mesh.run_method(self, to_losses, tokens, specs, tokens, targets, arguments, options)

    @nn.nowrap
    def init_memory(self, batch_size: int) -> AnyState:
        """Returns an empty `Memory`, for training."""
        batch_size = options.convert(batch_size, options.Count, "batch_size")
        return empty_memory(self.config, batch_size, self.config.memory_slots)

    @nn.nowrap
    def init_cache(self, batch_size: int) -> AnyState:
        """Returns an empty KV cache, for evaluation and generation."""
        batch_size = options.convert(batch_size, options.Count, "batch_size")
        return empty_cache(self.config, batch_size, self.config.memory_slots)

    @nn.nowrap
    def init_stream(self, batch_size: int, longest_segment: int) -> State:
        """Returns a KV cache that is updated in place, which our own evaluation and generation carry."""
        return empty_stream(self.config, batch_size, longest_segment)

    @nn.nowrap
    def for_segments(self, variables: Variables, length: int) -> Callable[..., tuple[Any, Any]]:
        """Returns `apply` for segments of `length` after a full memory, with the schemes' tables built now."""
        schemes = self.apply(variables, length, self.config.memory_length + length, method="bind_schemes")
        return functools.partial(self.apply, variables, schemes=schemes)

    @nn.compact
    def forward(
        self,
        tokens: Tokens,
        memory: AnyState | None = None,
        document_ids: Tokens | None = None,
        token_mask: TokenMask | None = None,
        deterministic: bool = True,
        *,
        schemes: BoundSchemes | None = None,
        window: Array | None = None,
        absolute_positions: Tokens | None = None,
    ) -> tuple[Readout, AnyState]:
        """Runs one segment, up to the last product.

        Args:
            window: It narrows every layer's. It may be traced, so that one program serves many windows.
            absolute_positions: Where a built-in absolute scheme puts the tokens, if they go on from a KV cache.
        """
        config = self.config
        self.check_inputs(tokens, memory, document_ids, token_mask)
        batch, length = tokens.shape
        memory = empty_memory(config, batch, 0) if memory is None else memory
        _, state = varying_alike((tokens, taken_in(memory, length)))
        ids = None if document_ids is None else jnp.asarray(document_ids).astype(jnp.int32)
        mask, by_key = state.mask(config, length, token_mask, ids), state.by_key(config, tokens, token_mask, ids)
        if window is not None:
            mask = mask.narrowed(window)
        has_previous = find_previous(mask, state.valid[:, :1], config.sink_slots) if config.key_shift else None

        draws = not deterministic and (config.has_dropout or self.has_rng("dropout"))
        keys = RandomKeys.split(self.make_rng("dropout") if draws else None, config)
        schemes = schemes or self.bind_schemes(length, mask.key_length)
        schemes = schemes.given(by_key=by_key, key=keys.schemes, deterministic=deterministic)

        embedding = self._embedding("embedding")
        x = self._embed(embedding, tokens, token_mask, ids, schemes.absolute, absolute_positions)
        x = drop(x, config.dropout, keys.embeddings)
        x, layers = self._layers(x, state.layers, schemes.layers, mask, has_previous, keys.layers)
        x = Norm(config, name="final_norm").at_the_end(x)
        x = drop(x, config.dropout, keys.output)

        unembedding = embedding if config.tie_embeddings else self._embedding("unembedding")
        bias = None
        if config.logit_bias:
            bias = self.param("logit_bias", nn.initializers.zeros, (config.vocab_size,), jnp.float32)
        state = state.after_segment(config, mask, by_key, ids)._replace(layers=layers)
        return Readout(x, unembedding, bias), handed_back(state, memory)

    @nn.compact
    def bind_schemes(self, query_length: int, key_length: int) -> BoundSchemes:
        """Returns the schemes with their parameters and their offset terms."""
        config = self.config

        def declared(scheme: Scheme, owner: str, names: list[str]) -> Params:
            return _SchemeParameters(config, config.schemes.index(scheme), name=owner)(names)

        shared = {x: declared(x, owner_of_shared(config, x), config.survey(x).shared) for x in config.schemes}
        layers: list[BoundScheme] = []
        for i in range(config.num_layers):
            scheme = config.layer(i).scheme
            if i >= len(config.period) and not config.survey(scheme).own:
                layers.append(layers[i - len(config.period)])
                continue
            own = declared(scheme, f"positions_{i}", config.survey(scheme).own)
            bound = BoundScheme.of(shared[scheme] | own, scheme, config.context(query_length, key_length, i))
            layers.append(dataclasses.replace(bound, terms=bound.terms.map(by_token)))  # Their rows lie as tokens do.

        if config.is_relative:
            return BoundSchemes(None, layers)
        return BoundSchemes(BoundScheme(shared[config.scheme], config.scheme, layers[0].context), layers)

    @nn.nowrap
    def check_inputs(
        self, tokens: Tokens, memory: AnyState | None, document_ids: Tokens | None, token_mask: TokenMask | None
    ) -> None:
        """Refuses wrong shapes and, where their values are known, token ids outside the vocabulary."""
        check_tokens(self.config, tokens, document_ids, token_mask)
        if callers_mesh.is_split_by_hand(tokens):
            raise RelposError('A Transformer splits its own sequence. Leave "context" out of shard_map\'s axis_names.')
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
        positions: Tokens | None,
    ) -> Activations:
        config, (batch, length) = self.config, tokens.shape
        x = by_token(_look_up(embedding, tokens, token_mask))
        if config.scale_embeddings:
            x *= config.d_model**0.5
        if absolute is not None:
            in_the_segment = make_mask(batch, length, length, causal=True, document_ids=document_ids)
            absolute = absolute.for_the_last(length).given(mask=in_the_segment)
            if positions is not None:
                absolute = absolute.given(by_key=ByKey(positions=jnp.asarray(positions)), has_given_positions=True)
            x = absolute.embed(x)
        x = x.astype(config.dtype)
        return Norm(config, name="embedding_norm")(x) if config.embedding_norm else x

    @nn.nowrap
    def _layers(
        self,
        x: Activations,
        memory: PyTree,
        schemes: list[BoundScheme],
        mask: Mask,
        has_previous: HasPrevious | None,
        keys: list[Array | None],
    ) -> tuple[Activations, PyTree]:
        """Runs every layer. With `scan_layers`, a scan runs whole repeats of their pattern, and the rest follow."""
        config = self.config
        make_layer = nn.remat(Layer) if config.remat else Layer
        names = [f"layer_{i}" for i in range(config.num_layers)]

        def run_in_turn(x: Activations, memories: dict[int, LayerMemory]) -> tuple[Activations, list[LayerMemory]]:
            afterwards = []
            for i, own in memories.items():
                x, own = make_layer(config, name=names[i])(x, own, schemes[i], mask, has_previous, keys[i])
                afterwards.append(own)
            return x, afterwards

        if isinstance(memory, list):  # A scan would stack the ring buffers, which copies them at every token.
            return run_in_turn(x, dict(enumerate(memory)))

        def run_one(x: Activations, memory: LayerMemory, layer: PyTree) -> tuple[Activations, LayerMemory]:
            weights, scheme, key = layer
            return make_layer(config, parent=None).bind({"params": weights})(x, memory, scheme, mask, has_previous, key)

        remembered: list[LayerMemory] = []
        scanned = 0
        if config.scan_layers and not self.is_initializing() and not self.is_mutable_collection("intermediates"):
            scanned = config.num_layers - config.num_layers % len(config.period)
            weights: list[Params] = [self.get_variable("params", name) for name in names]
            layers = list(zip(weights, schemes, keys, strict=True))[:scanned]
            x, afterwards = scan_over_layers(run_one, x, memory, layers, len(config.period))
            remembered.append(afterwards)

        x, unrolled = run_in_turn(x, {i: pick(memory, i) for i in range(scanned, config.num_layers)})
        if unrolled:
            remembered.append(stack(unrolled))
        return x, jax.tree.map(lambda *each: jnp.concatenate(each), *remembered)


def specs_of_results(tokens: Tokens, memory: PyTree) -> PyTree:
    """Under Explicit axes, the logits are split as the tokens are, and the memory as it was."""
    return callers_mesh.spec_of(tokens), jax.tree.map(callers_mesh.spec_of, memory) or PartitionSpec()


def owner_of_shared(config: ModelConfig, scheme: Scheme) -> str:
    """Returns the name under which the layers share this scheme's parameters."""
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
    rows = jnp.asarray(embedding).at[by_token(ids)].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
    return rows.astype(jnp.promote_types(rows.dtype, jnp.float32))
