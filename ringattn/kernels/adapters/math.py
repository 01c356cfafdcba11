"""Attention in plain torch, tile by tile. It takes every option and dtype."""

from collections.abc import Callable, Iterator
from functools import cached_property

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor

from ringattn._torch.private import outside_operator
from ringattn.kernels.adapters.base import Adapter
from ringattn.kernels.contract import OPTIONS, Problem, Support
from ringattn.kernels.launches import Blocks
from ringattn.kernels.modifiers import HIDING_SCORE, Modifiers, chosen_keys, hiding_entry, pick
from ringattn.plan.blocks import Block
from ringattn.plan.tokens import INDEX, MASK_ROW, POSITION, SAMPLE
from ringattn.tensors import accum_dtype, merge_stacked


class Math(Adapter):
    """`tile` is the side of the largest square of scores that it holds for a head."""

    name = "math"
    supports = Support(
        devices=("cpu", "cuda", "mps", "xpu"),
        grouped_heads=True,
        masks="blocks",
        options=OPTIONS,
        deterministic=True,
        tflops=0.01,
        call_seconds=1e-3,
    )

    def __init__(self, tile: int = 512) -> None:
        self.tile = tile

    def needs_self_check(self, problem: Problem) -> bool:
        return False  # Plain torch is what the self-check compares with.

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, blocks: Blocks, modifiers: Modifiers
    ) -> tuple[Tensor, Tensor]:
        dtype = accum_dtype(q.dtype)
        out = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=dtype)
        lse = q.new_full(q.shape[:3], -torch.inf, dtype=dtype)
        for tile in self._tiles(q, k, v, blocks, modifiers):
            scores = tile.finish(tile.add_bias(tile.capped_scores()))
            tile_lse = scores.logsumexp(3)
            tile_out = tile.by_key(tile.drop(_probabilities(scores, tile_lse)), tile.v)
            rows = tile.rows
            out[rows], lse[rows] = merge_stacked(
                torch.stack([out[rows], tile_out]), torch.stack([lse[rows], tile_lse])
            )
        return out, lse

    def backward(
        self,
        grad_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        *,
        blocks: Blocks,
        modifiers: Modifiers,
    ) -> tuple[Tensor, Tensor, Tensor]:
        dtype = accum_dtype(q.dtype)
        dq, dv = (torch.zeros_like(tensor, dtype=dtype) for tensor in (q, v))
        dk = k.new_zeros((*k.shape[:3], q.shape[3]), dtype=dtype)
        for tile in self._tiles(q, k, v, blocks, modifiers):
            grad = grad_out[tile.rows].to(dtype)
            capped = tile.capped_scores()
            with outside_operator(), torch.enable_grad():  # Autograd differentiates `score_mod`.
                biased = tile.add_bias(capped).detach().requires_grad_(modifiers.score_mod is not None)
                scores = tile.finish(biased)
            p = _probabilities(scores.detach(), lse[tile.rows])
            dv[tile.columns] += tile.by_query(tile.drop(p), grad)
            delta = (grad * out[tile.rows]).sum(3)
            if modifiers.lse_grad is not None:
                delta -= modifiers.lse_grad[tile.rows]
            ds = p * (tile.drop(tile.dot(grad, tile.v)) - delta.unsqueeze(3))
            if modifiers.score_mod is not None:
                ds = _through_score_mod(scores, biased, ds, modifiers).masked_fill(p == 0, 0)
            if modifiers.mask_grad is not None:
                modifiers.mask_grad.index_put_(
                    tile.mask_index, ds.to(modifiers.mask_grad.dtype), accumulate=True
                )
            if modifiers.softcap:
                ds = ds * (1 - (capped / modifiers.softcap).square())
            dq[tile.rows] += tile.by_key(ds, tile.k) * modifiers.scale
            dk[tile.columns] += tile.by_query(ds, tile.q) * modifiers.scale
        if modifiers.is_latent:
            size = v.shape[3]
            return dq, F.pad(dk[..., size:], (0, k.shape[3] + size - q.shape[3])), dv + dk[..., :size]
        return dq, dk, dv

    def _tiles(
        self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, modifiers: Modifiers
    ) -> Iterator["_Tile"]:
        tokens = blocks.tokens(q.device)
        for block in blocks.blocks:
            for top in range(block.q_start, block.q_stop, self.tile):
                strip = block.clip(top, top + self.tile)
                assert strip is not None
                for left in range(strip.k_start, strip.k_stop, self.tile):
                    tile = strip.clip(top, top + self.tile, left, left + self.tile)
                    assert tile is not None
                    yield _Tile(tile, q, k, v, tokens, modifiers)


def _probabilities(scores: Tensor, lse: Tensor) -> Tensor:
    return (scores - lse.masked_fill(lse == -torch.inf, torch.inf).unsqueeze(3)).exp()


def _through_score_mod(scores: Tensor, biased: Tensor, ds: Tensor, modifiers: Modifiers) -> Tensor:
    """The gradient of its input. Those of the tensors that it captures are added to their totals."""
    if not scores.requires_grad:
        return ds * 0
    ds, *grads = torch.autograd.grad(scores, [biased, *modifiers.captured], ds, materialize_grads=True)
    for total, grad in zip(modifiers.captured_grads, grads, strict=True):
        total.add_(grad.detach())
    return ds.detach()


class _Tile:
    """A small block, with index tensors that broadcast to its `[batch, heads, queries, keys]` scores."""

    def __init__(
        self, block: Block, q: Tensor, k: Tensor, v: Tensor, tokens: list[Tensor], modifiers: Modifiers
    ) -> None:
        self.block, self.modifiers = block, modifiers
        self.rows = slice(None), slice(None), slice(block.q_start, block.q_stop)
        self.columns = slice(None), slice(None), slice(block.k_start, block.k_stop)
        self.q, self.k, self.v = (
            t.to(accum_dtype(q.dtype)) for t in (q[self.rows], k[self.columns], v[self.columns])
        )
        if modifiers.is_latent:
            self.k = torch.cat([self.v, self.k], dim=3)[..., : q.shape[3]]
        self.queries = tokens[0][:, self.rows[2], None].long()
        self.keys = tokens[1][:, self.columns[2]].long()
        self.batch = torch.arange(len(q), device=q.device).view(-1, 1, 1, 1) + self.queries[SAMPLE]
        self.head = torch.arange(q.shape[1], device=q.device).view(-1, 1, 1)

    def _grouped(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(1, (self.k.shape[1], -1))

    def dot(self, by_query: Tensor, by_key: Tensor) -> Tensor:
        return einsum(self._grouped(by_query), by_key, "b h r q d, b h k d -> b h r q k").flatten(1, 2)

    def by_key(self, weights: Tensor, tensor: Tensor) -> Tensor:
        return einsum(self._grouped(weights), tensor, "b h r q k, b h k d -> b h r q d").flatten(1, 2)

    def by_query(self, weights: Tensor, tensor: Tensor) -> Tensor:
        return einsum(self._grouped(weights), self._grouped(tensor), "b h r q k, b h r q d -> b h k d")

    @property
    def mask_index(self) -> tuple[Tensor, ...]:
        assert self.modifiers.mask is not None
        return pick(self.modifiers.mask, self.batch, self.head, self.queries[MASK_ROW], self.keys[INDEX])

    @cached_property
    def entries(self) -> Tensor:
        """Of attn_mask."""
        assert self.modifiers.mask is not None
        return self.modifiers.mask[self.mask_index]

    @cached_property
    def hidden_by_mask(self) -> Tensor:
        entries = self.entries
        return ~entries if entries.dtype == torch.bool else entries <= hiding_entry(entries.dtype)

    def is_chosen(self, indices: Tensor) -> Tensor:
        lists = indices[self.batch[:, 0, :, 0], :, self.queries[MASK_ROW, :, 0]].transpose(1, 2)
        keys, order = self.keys[INDEX].sort()
        places = torch.searchsorted(keys, lists.long().contiguous()).clamp(max=len(keys) - 1)
        chosen = chosen_keys(places.where(keys[places] == lists, -1), len(keys))[..., order.argsort()]
        return chosen.repeat_interleave(self.q.shape[1] // chosen.shape[1], dim=1)

    def capped_scores(self) -> Tensor:
        scores, cap = self.dot(self.q, self.k) * self.modifiers.scale, self.modifiers.softcap
        return cap * (scores / cap).tanh() if cap else scores

    def add_bias(self, scores: Tensor) -> Tensor:
        alibi, mask = self.modifiers.alibi, self.modifiers.mask
        if alibi is not None:
            distance = (self.queries[POSITION] - self.keys[POSITION]).abs()
            scores = scores - alibi[pick(alibi, self.batch, self.head)] * distance
        if mask is not None and mask.dtype != torch.bool:
            scores = scores + self.entries.masked_fill(self.hidden_by_mask, 0).to(scores.dtype)
        return scores

    def finish(self, scores: Tensor) -> Tensor:
        """Apply `score_mod`, then hide what is not visible."""
        m = self.modifiers
        visible = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device)
        diagonal = self.block.k_start - self.block.q_start
        visible = visible.tril(self.block.high - diagonal).triu(self.block.low - diagonal)
        for valid, tokens in ((m.valid_queries, self.queries), (m.valid_keys, self.keys)):
            if valid is not None:
                visible = visible & valid[self.batch, tokens[INDEX]]
        if m.mask is not None:
            visible = visible & ~self.hidden_by_mask
        if m.indices is not None:
            visible = visible & self.is_chosen(m.indices)
        if m.mask_mod is not None:
            visible = visible & self._call(lambda _, *place: m.mask_mod(*place), scores.detach())  # type: ignore[misc]
        if m.score_mod is not None:
            scores = self._call(m.score_mod, scores).to(scores.dtype)
            visible = visible & ~(scores <= HIDING_SCORE)  # NaN stays visible.
        return scores.masked_fill(~visible, -torch.inf)

    def _call(self, callback: Callable[..., Tensor], scores: Tensor) -> Tensor:
        """Callbacks are written for one score at a time."""
        axes = (None, None, None, 0), (None, None, 0, None), (None, 0, None, None), (0, None, None, None)
        for axis in axes:
            callback = torch.vmap(callback, in_dims=(0, *axis))
        heads = self.head.flatten() + self.modifiers.first_head
        with outside_operator():
            return callback(
                scores, self.batch[:, 0, 0, 0], heads, self.queries[INDEX, :, 0], self.keys[INDEX]
            )

    def drop(self, weights: Tensor) -> Tensor:
        m = self.modifiers
        if not m.dropout_p:
            return weights
        return (
            weights * m.keeps(self.batch, self.head, self.queries[INDEX], self.keys[INDEX]) * m.dropout_gain
        )
