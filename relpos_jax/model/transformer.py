"""A causal Transformer language model with explicit memory."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from relpos_jax import options
from relpos_jax.arrays import Activations, Logits, Params, TokenMask, Tokens, check_array
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError
from relpos_jax.model import memory as state
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.layers import Layer, Past, drop, layer_norm
from relpos_jax.model.linear import matmul
from relpos_jax.model.memory import Cache, Memory
from relpos_jax.schemes.binding import BoundScheme, declare, parameter_names

# Each layer's scheme, with the terms that it built.
Positions = list[tuple[BoundScheme, OffsetTerms]]


class Transformer(nn.Module):
    """Maps a segment of tokens and a memory to next-token logits and the next memory.

    The scheme's parameters are under `positions_shared` and `positions_<layer>`. No other
    parameter's name or initial value depends on the scheme.
    """

    config: ModelConfig

    def __post_init__(self) -> None:
        options.check_fields(self)
        super().__post_init__()

    @nn.nowrap
    def init_memory(self, batch_size: int) -> Memory:
        """An empty `Memory`, for training."""
        batch_size = options.convert(batch_size, options.Count, "batch_size")
        return state.empty(Memory, self.config, batch_size, self.config.memory_length)

    @nn.nowrap
    def init_cache(self, batch_size: int) -> Cache:
        """An empty `Cache`, for evaluation and generation."""
        batch_size = options.convert(batch_size, options.Count, "batch_size")
        return state.empty(Cache, self.config, batch_size, self.config.memory_length)

    @nn.compact
    def __call__(
        self,
        tokens: Tokens,
        memory: Memory | Cache | None = None,
        document_ids: Tokens | None = None,
        token_mask: TokenMask | None = None,
        deterministic: bool = True,
        *,
        _positions: Positions | None = None,
    ) -> tuple[Logits, Any]:
        """Runs one segment.

        Args:
            memory: The state from the segment before. The same type comes back; None is an empty `Memory`.
            document_ids: A document is a run of equal ids. None continues the current one.
            token_mask: False at padding, which keeps its position but is never attended to.
            deterministic: False turns dropout on, using the "dropout" random stream.
        """
        config = self.config
        check_inputs(config, tokens, memory, document_ids, token_mask)
        batch, length = tokens.shape
        memory = state.empty(Memory, config, batch, 0) if memory is None else memory
        plain = document_ids is None and token_mask is None and memory.valid.size == 0
        token_mask = jnp.ones((batch, length), bool) if token_mask is None else token_mask
        if document_ids is None:
            document_ids = jnp.repeat(memory.document_id[:, None], length, axis=1)
        document_ids = jnp.asarray(document_ids).astype(jnp.int32)
        mask = state.segment_mask(memory, token_mask, document_ids, config.window)
        mask = dataclasses.replace(mask, by_offset_alone=plain)
        positions = _positions or self._positions(length, mask.keys.shape[1])
        key = None if deterministic or not (config.dropout or config.attention_dropout) else self.make_rng("dropout")

        shape, normal = (config.vocab_size, config.d_model), nn.initializers.normal(config.d_model**-0.5)
        embedding = self.param("embedding", normal, shape)
        # Under jit a bad id cannot be refused. It gives NaN, where indexing would wrap a negative one.
        ids = jnp.where(token_mask, jnp.asarray(tokens, jnp.int32), 0)
        x = jnp.asarray(embedding).at[ids].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
        x = positions[0][0].embed(x * config.d_model**0.5).astype(config.dtype)

        x, past = self._layers(drop(x, config.dropout, key, config.num_layers), mask, memory[:-2], positions, key)

        x = layer_norm(config, "final_norm")(x) if config.norm == "pre" else x
        x = drop(x, config.dropout, key, config.num_layers + 1)
        unembedding = embedding if config.tie_embeddings else self.param("unembedding", normal, shape)
        logits = matmul(x, unembedding.T)
        logits += self.param("logit_bias", nn.initializers.zeros, shape[:1], jnp.float32)
        fields: Any = (*past, state.still_valid(mask, config.memory_length), document_ids[:, -1])
        return logits, type(memory)(*fields)

    @nn.compact
    def _positions(self, query_length: int, key_length: int) -> Positions:
        config, context = self.config, self.config.context(query_length, key_length)
        once, per_layer = parameter_names(config.scheme, context)

        def bind(params: Params) -> tuple[BoundScheme, OffsetTerms]:
            scheme = BoundScheme(params, config.scheme, context)
            return scheme, scheme.terms()

        shared = _SchemeParameters(config, name="positions_shared")(once)
        if not per_layer:
            return [bind(shared)] * config.num_layers
        owners = [_SchemeParameters(config, name=f"positions_{i}") for i in range(config.num_layers)]
        return [bind(shared | owner(per_layer)) for owner in owners]

    @nn.nowrap
    def _layers(
        self, x: Activations, mask: Mask, past: Past, positions: Positions, key: Array | None
    ) -> tuple[Activations, Past]:
        config = self.config
        names = [f"layer_{i}" for i in range(config.num_layers)]
        inputs = [(*each, None if key is None else jax.random.fold_in(key, i)) for i, each in enumerate(positions)]
        layer = nn.remat(Layer) if config.remat else Layer
        if config.scan_layers and not self.is_initializing() and not self.is_mutable_collection("intermediates"):
            # The weights are stacked here and not in storage, so the parameter tree is the same.
            def step(x: Activations, each: tuple[Params, Past, Any]) -> Any:
                return layer(config, parent=None).apply({"params": each[0]}, x, mask, each[1], *each[2])

            weights: list[Params] = [self.get_variable("params", name) for name in names]
            return jax.lax.scan(step, x, (_stack(weights), past, _stack(inputs)))
        remembered = []
        for i, name in enumerate(names):
            x, new = layer(config, name=name)(x, mask, tuple(each[i] for each in past), *inputs[i])
            remembered.append(new)
        return x, _stack(remembered)


class _SchemeParameters(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, names: list[str]) -> Params:
        return declare(self, self.config.scheme, self.config.context(1, 1), names)


def _stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def check_inputs(config: ModelConfig, tokens: Any, memory: Any, document_ids: Any, token_mask: Any) -> None:
    """Refuses wrong shapes and, where their values are known, token ids outside the vocabulary."""
    check_array("tokens", tokens, "integer", batch=None, length=None)
    batch, length = tokens.shape
    if batch == 0 or length == 0:
        raise RelposError(f"tokens is empty: its shape is {list(tokens.shape)}.")
    if memory is not None:
        state.check(memory, config, batch)
    if document_ids is not None:
        check_array("document_ids", document_ids, "integer", batch=batch, length=length)
        if isinstance(document_ids, np.ndarray) and (document_ids != document_ids.astype(np.int32)).any():
            raise RelposError("document_ids must fit in int32.")
    if token_mask is not None:
        check_array("token_mask", token_mask, "boolean", batch=batch, length=length)
    if all(_readable(x) for x in (tokens, token_mask)):
        ids = np.asarray(tokens) if token_mask is None else np.asarray(tokens)[np.asarray(token_mask)]
        if (wrong := ids[(ids < 0) | (ids >= config.vocab_size)]).size:
            raise RelposError(f"tokens holds the id {wrong[0]}, but vocab_size is {config.vocab_size}.")


def _readable(x: Any) -> bool:
    return not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)


def initial_weights(config: ModelConfig, key: Array) -> Params:
    # No weight depends on the backend, and the reference runs anywhere.
    model = Transformer(dataclasses.replace(config, backend="reference"))
    return dict(model.init(key, jnp.zeros((1, 1), jnp.int32))["params"])


@functools.lru_cache(maxsize=64)
def weight_shapes(config: ModelConfig) -> Params:
    return jax.eval_shape(lambda: initial_weights(config, jax.random.key(0)))
