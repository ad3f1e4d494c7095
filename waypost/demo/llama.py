"""A small Llama over bytes: RMSNorm, rotary positions, grouped-query attention and SwiGLU."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

VOCABULARY = 256


class Llama(nn.Module):
    """Maps bytes of shape (batch, length) to logits for the next byte, of shape (batch, length, 256).

    Args:
        width: The size of the hidden state.
        depth: The number of transformer blocks.
        heads: The number of query heads. It must divide `width`.
        kv_heads: The number of key and value heads. It must divide `heads`.

    Example:
        logits = Llama(width=64, depth=2)(passages(32)[:8, :-1])
    """

    def __init__(self, *, width: int = 128, depth: int = 4, heads: int = 4, kv_heads: int = 2) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, heads, kv_heads) for _ in range(depth))
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        _initialized(self)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        logits: Tensor = self.head(self.norm(hidden))
        return logits


class Block(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width, eps=1e-5)
        self.attention = Attention(width, heads, kv_heads)
        self.mlp_norm = nn.RMSNorm(width, eps=1e-5)
        inner = width * 11 // 4
        self.gate = nn.Linear(width, inner, bias=False)
        self.up = nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.attention(self.attention_norm(hidden))
        normed = self.mlp_norm(hidden)
        output: Tensor = hidden + self.down(F.silu(self.gate(normed)) * self.up(normed))
        return output


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.head_width = width // heads
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, kv_heads * self.head_width, bias=False)
        self.value = nn.Linear(width, kv_heads * self.head_width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = (
            project(hidden).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(_rotated(query), _rotated(key), value, is_causal=True, enable_gqa=True)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output


def _rotated(heads: Tensor) -> Tensor:
    length, width = heads.shape[-2:]
    rates = 10_000.0 ** (-torch.arange(0, width, 2, device=heads.device) / width)
    angles = torch.outer(torch.arange(length, device=heads.device), rates)
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


def layer_factories(*, width: int, depth: int, heads: int = 4, kv_heads: int = 2) -> list[Callable[[], nn.Module]]:
    """The same Llama as `job.pipeline` takes it: a factory for the embedding, for each block, and for the head."""

    def embed() -> nn.Module:
        return _initialized(nn.Embedding(VOCABULARY, width))

    def block() -> nn.Module:
        return _initialized(Block(width, heads, kv_heads))

    def head() -> nn.Module:
        parts = OrderedDict(norm=nn.RMSNorm(width, eps=1e-5), out=nn.Linear(width, VOCABULARY, bias=False))
        return _initialized(nn.Sequential(parts))

    return [embed, *[block] * depth, head]


def next_byte_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _initialized(module: nn.Module) -> nn.Module:
    for parameter in module.parameters():
        if parameter.ndim == 2:
            nn.init.normal_(parameter, std=0.02)
    return module
