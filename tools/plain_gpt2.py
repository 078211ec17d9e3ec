"""Times GPT-2's training step in plain PyTorch, as the peer of fineweb.toml. It has no documents and no RoPE."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from relpos_jax.bench.attention import median_ms
from relpos_jax.config.schema import RunConfig
from relpos_jax.model.config import ModelConfig
from relpos_jax.tables import Row


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, self.heads = config.d_model, config.num_heads
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, config.ff_width), nn.GELU("tanh"), nn.Linear(config.ff_width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.to_heads(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.from_heads(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Model(nn.Module):
    def __init__(self, config: ModelConfig, length: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.02 * torch.randn(config.vocab_size, config.d_model))
        self.positions = nn.Parameter(0.02 * torch.randn(length, config.d_model))
        self.layers = nn.Sequential(*(Block(config) for _ in range(config.num_layers)), nn.LayerNorm(config.d_model))

    def forward(self, tokens: Tensor) -> Tensor:
        """Returns the loss."""
        x = self.layers(functional.embedding(tokens[:, :-1], self.embedding) + self.positions)
        return functional.cross_entropy(functional.linear(x, self.embedding).flatten(0, 1), tokens[:, 1:].flatten())


def time_step(config: RunConfig, device: str) -> Row:
    """Takes the recipe's step under autocast, with fused AdamW. On a GPU the model is compiled."""
    train = config.train
    model = Model(config.model, train.segment_length).to(device)
    loss, optimizer = torch.compile(model, disable=device == "cpu"), torch.optim.AdamW(model.parameters(), fused=True)
    shape = train.segments_per_step, train.batch_size, train.segment_length + 1
    segments = torch.randint(config.model.vocab_size, shape, device=device)

    def step() -> None:
        optimizer.zero_grad()
        for tokens in segments:
            with torch.autocast(device, torch.bfloat16):
                share = loss(tokens) / len(segments)
            share.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        torch.get_device_module(device).synchronize()

    ms = median_ms(step, 5)
    return {"ms": ms, "tokens_per_second": 1000 * train.batch_size * train.step_length / ms}
