"""A model of your own: attention with a gate on its output, built from `RelativeAttention` and `Memory`.

relpos study --config examples/gated_attention.toml --workdir runs/gated
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

import relpos_jax as rp


class GatedBlock(nn.Module):
    config: rp.ModelConfig

    @nn.compact
    def __call__(self, x, remembered, key_mask, document_ids):
        config, length = self.config, x.shape[1]
        joined = jnp.concatenate([remembered, x], axis=1)
        h = nn.LayerNorm()(joined)

        def to_heads(h):
            return nn.Dense(config.d_model, use_bias=False)(h).reshape(*h.shape[:2], config.num_heads, -1)

        attention = rp.RelativeAttention(config.scheme, window=config.window, backend=config.backend)
        out = attention(to_heads(h[:, -length:]), to_heads(h), to_heads(h), key_mask, document_ids, inputs=h)
        out *= nn.sigmoid(to_heads(h[:, -length:]))  # The gate.
        x += nn.Dense(config.d_model, use_bias=False)(out.reshape(x.shape))
        x += nn.Dense(config.d_model)(nn.relu(nn.Dense(config.d_ff or 4 * config.d_model)(nn.LayerNorm()(x))))
        return x, jax.lax.stop_gradient(joined[:, length:])


@rp.register_model("gated")
class GatedTransformer(nn.Module):
    config: rp.ModelConfig

    def init_memory(self, batch_size):
        config, slots = self.config, (batch_size, self.config.memory_length)
        inputs = jnp.zeros((config.num_layers, *slots, config.d_model))
        return rp.Memory(inputs, valid=jnp.zeros(slots, bool), document_id=jnp.zeros(batch_size, jnp.int32))

    @nn.compact
    def __call__(self, tokens, memory=None, document_ids=None, token_mask=None, deterministic=True):
        config, (batch, length) = self.config, tokens.shape
        memory = self.init_memory(batch) if memory is None else memory

        # The keys are the remembered tokens, which are all of one document, and then the segment's.
        ids = jnp.broadcast_to(memory.document_id[:, None], (batch, config.memory_length + length))
        ids = ids if document_ids is None else ids.at[:, -length:].set(document_ids)
        key_mask = jnp.hstack([memory.valid, jnp.ones((batch, length), bool) if token_mask is None else token_mask])

        embed = nn.Embed(config.vocab_size, config.d_model)
        x, inputs = embed(tokens) * config.d_model**0.5, []
        for remembered in memory.inputs:
            x, kept = GatedBlock(config)(x, remembered, key_mask, ids)
            inputs.append(kept)

        in_the_last_document = jax.lax.cummin((ids == ids[:, -1:]).astype(int), axis=1, reverse=True) > 0
        valid = (key_mask & in_the_last_document)[:, length:]
        return embed.attend(nn.LayerNorm()(x)), rp.Memory(jnp.stack(inputs), valid, ids[:, -1])
