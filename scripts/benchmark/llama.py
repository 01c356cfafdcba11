"""A training step of a few layers of Llama-3-8B's shape: no embedding, loss, optimiser or gradient sum."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cell import DEVICE, DTYPE, Cell, random_tensor
from .contenders import Attention
from .measure import Step

LAYERS = 4


class Layer(nn.Module):
    def __init__(self, cell: Cell) -> None:
        super().__init__()
        width, kv_width = cell.heads * cell.head_dim, cell.kv_heads * cell.head_dim
        hidden = width * 7 // 2

        def linear(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False, device=DEVICE, dtype=DTYPE)

        self.head_dim = cell.head_dim
        self.norms = nn.ModuleList(nn.RMSNorm(width, device=DEVICE, dtype=DTYPE) for _ in range(2))
        self.qkv = nn.ModuleList(linear(width, outputs) for outputs in (width, kv_width, kv_width))
        self.out = linear(width, width)
        self.gate, self.up, self.down = linear(width, hidden), linear(width, hidden), linear(hidden, width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attention: Attention) -> Tensor:
        normed = self.norms[0](x)
        q, k, v = (project(normed).unflatten(2, (-1, self.head_dim)) for project in self.qkv)
        q, k = (t * cos + t.roll(self.head_dim // 2, -1) * sin for t in (q, k))  # rotary embedding
        if attention.layout == "bhsd":
            attended = attention.attend(*(t.transpose(1, 2) for t in (q, k, v))).transpose(1, 2)
        else:
            attended = attention.attend(q, k, v)
        x = x + self.out(attended.flatten(2))
        normed = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class TrainingStep:
    """A workload whose contenders share one set of layers."""

    def __init__(self, cell: Cell, layers: int = LAYERS) -> None:
        self.layers = nn.ModuleList(Layer(cell) for _ in range(layers))

    def __call__(self, cell: Cell, attention: Attention) -> Step:
        tokens = cell.seq_len // cell.world if attention.tokens is None else attention.tokens
        x, grad = (
            random_tensor(role, 1, tokens, cell.heads * cell.head_dim) for role in ("query", "gradient")
        )
        angles = random_tensor("key", 1, tokens, 1, cell.head_dim)
        cos, sin = angles.cos(), angles.sin()
        leaves = [x.requires_grad_(), *self.layers.parameters()]

        def step(backward: bool) -> object:
            out = x
            for layer in self.layers:
                out = layer(out, cos, sin, attention)
            return torch.autograd.grad(out, leaves, grad) if backward else out

        return step
