"""DeepSeek's sparse attention from nvidia-cudnn-frontend, for `indices` into one latent."""

from dataclasses import replace
from importlib import import_module

import torch
from torch import Tensor

from ringattn.kernels.adapters.indexed import Indexed
from ringattn.kernels.contract import HALF
from ringattn.kernels.launches import Blocks
from ringattn.kernels.modifiers import Modifiers
from ringattn.tensors.hardware import numbers

_HEADS = (16, 32, 64, 96, 128)


class CudnnSparse(Indexed):
    """`indexed` finds each query's rows, and takes the calls that do not suit cuDNN."""

    name = "cudnn_sparse"
    releases = ("triton", "nvidia-cudnn-frontend", "nvidia-cutlass-dsl-libs-cu13")
    needs = ("indices", "latent")
    _trial_heads = _HEADS[0], 1
    supports = replace(
        Indexed.supports,
        capabilities=(9, 9),
        dtypes=HALF,
        head_sizes=(512,),
        value_size=False,
        options=("holes", "indices", "latent"),
        deterministic=False,
        tflops=250,
    )

    def load(self) -> None:
        super().load()
        if numbers(found := import_module("cudnn").__version__) < (1, 35):
            raise ImportError(f"nvidia-cudnn-frontend is {found}; upgrade it to 1.35")
        package = import_module("cudnn.deepseek_sparse_attention")
        self._forward = package.sparse_attention_forward_wrapper
        self._backward = package.sparse_attention_backward_wrapper

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, blocks: Blocks, modifiers: Modifiers
    ) -> tuple[Tensor, Tensor]:
        if not _suits(q, k, modifiers):
            return super().forward(q, k, v, blocks=blocks, modifiers=modifiers)
        latent, rows, counts = self._keys(q, k, v, blocks, modifiers)
        results = self._forward(_flat(q), latent, rows, topk_length=counts, softmax_scale=modifiers.scale)
        lse = results["lse"].masked_fill_(counts[:, None] == 0, -torch.inf)
        return _by_sample(results["out"], q), _by_sample(lse, q).contiguous()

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
        if not _suits(q, k, modifiers):
            return super().backward(grad_out, q, k, v, out, lse, blocks=blocks, modifiers=modifiers)
        latent, rows, counts = self._keys(q, k, v, blocks, modifiers)
        forward = map(_flat, (out, grad_out, lse.masked_fill(lse == -torch.inf, torch.inf)))
        no_sinks = lse.new_full(q.shape[1:2], -torch.inf)
        results = self._backward(_flat(q), latent, *forward, no_sinks, rows, modifiers.scale, counts)
        grad = results["dkv"].view(*v.shape[:3], -1)
        dk = grad[..., v.shape[3] :] if q.shape[3] > v.shape[3] else torch.zeros_like(k)
        return _by_sample(results["dq"], q), dk, grad[..., : v.shape[3]]

    def _keys(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, m: Modifiers) -> tuple[Tensor, ...]:
        """All samples' latents end to end, each query's rows of them, and how many those are."""
        rows, counts = self._select(k, blocks, m, slice(0, q.shape[2]))
        firsts = torch.arange(len(k), dtype=torch.int32, device=k.device).view(-1, 1, 1, 1) * k.shape[2]
        is_unused = torch.arange(rows.shape[3], device=k.device) >= counts[..., None]
        latent = torch.cat([v, k], dim=3) if q.shape[3] > v.shape[3] else v.contiguous()
        rows = rows.add_(firsts).masked_fill_(is_unused, -1)
        return latent.flatten(0, 2), rows.flatten(0, 2), counts.flatten()


def _suits(q: Tensor, k: Tensor, modifiers: Modifiers) -> bool:
    assert modifiers.indices is not None
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    fits_int32 = batch * (keys + 64) * size < 2**31  # Its backward counts in that, and pads the keys.
    # cuDNN needs a copy of all keys, which costs more than a decoding step's few reads.
    is_worth_a_copy = queries * modifiers.indices.shape[3] >= keys
    takes_heads = heads in _HEADS and k.shape[1] == 1
    return takes_heads and modifiers.lse_grad is None and fits_int32 and is_worth_a_copy


def _flat(tensor: Tensor) -> Tensor:
    """From `[batch, heads, tokens, ...]` to `[batch * tokens, heads, ...]`."""
    return tensor.transpose(1, 2).flatten(0, 1).contiguous()


def _by_sample(flat: Tensor, like: Tensor) -> Tensor:
    return flat.unflatten(0, (len(like), -1)).transpose(1, 2)
