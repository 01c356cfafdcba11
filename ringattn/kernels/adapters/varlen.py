"""What the flash attention family shares: tokens before heads, and sequences laid end to end."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from ringattn.kernels.adapters.base import Adapter
from ringattn.kernels.contract import Problem
from ringattn.kernels.launches import Sequences
from ringattn.tensors.hardware import Gpu


class Layout(NamedTuple):
    """With boundaries, tensors are `[tokens, heads, size]` and the log-sum-exp `[heads, tokens]`.

    Without, they are `[batch, tokens, heads, size]` and `[batch, heads, tokens]`.
    """

    cu_queries: Tensor | None
    cu_keys: Tensor | None
    max_queries: int
    max_keys: int
    left: int  # The window about the bottom-right diagonal; -1 is unbounded.
    right: int

    @property
    def causal(self) -> bool:
        return self.left == -1 and self.right == 0


class VarlenKernel(Adapter):
    """A subclass writes `flash_forward` and `flash_backward`. No row it is given is without keys.

    If it declares `value_size`, the smaller of the key's and the value's head size is zero-padded for it.
    """

    def seconds(self, problem: Problem) -> float:
        if self.supports.value_size:
            size = max(problem.sizes)
            flops = problem.flops * 2 * size / sum(problem.sizes)
            problem = replace(problem, head_size=size, value_size=size, flops=flops)
        return super().seconds(problem)

    def flash_forward(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, softcap: float
    ) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def flash_backward(
        self, tensors: tuple[Tensor, ...], lse: Tensor, layout: Layout, scale: float, softcap: float
    ) -> tuple[Tensor, ...]:
        """`tensors` are grad_out, q, k, v and out."""
        raise NotImplementedError

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, scale: float, softcap: float = 0.0, **mask: Any
    ) -> tuple[Tensor, Tensor]:
        layout, size = _layout(q, k, **mask), self._padded_size(k, v)
        queries, keys, values = (_to_flash(tensor, layout, size) for tensor in (q, k, v))
        out, lse = self.flash_forward(queries, keys, values, layout, scale, softcap)
        if layout.cu_queries is not None:
            lse = lse.unflatten(1, (len(q), -1)).transpose(0, 1)
        return _from_flash(out, v), lse

    def backward(
        self,
        grad_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        *,
        scale: float,
        softcap: float = 0.0,
        **mask: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        layout, size = _layout(q, k, **mask), self._padded_size(k, v)
        if layout.cu_queries is not None:
            lse = lse.transpose(0, 1).flatten(1)
        tensors = tuple(_to_flash(tensor, layout, size) for tensor in (grad_out, q, k, v, out))
        dq, dk, dv = self.flash_backward(tensors, aligned_lse(lse), layout, scale, softcap)[:3]
        return _from_flash(dq, q), _from_flash(dk, k), _from_flash(dv, v)

    def _padded_size(self, k: Tensor, v: Tensor) -> int | None:
        differ = k.shape[3] != v.shape[3]
        return max(k.shape[3], v.shape[3]) if differ and self.supports.value_size else None


class Flash2Kernel(VarlenKernel):
    """FlashAttention-2, inside torch or as a package."""

    def _cuda_fault(self, gpu: Gpu, problem: Problem) -> str | None:
        if problem.backward and 192 < max(problem.sizes) <= 224 and not gpu.has_large_shared_memory:
            return "it has no backward for head sizes 200 to 224 on this GPU"
        return None


def aligned_lse(lse: Tensor) -> Tensor:
    """Contiguous and on a 16-byte boundary, which a slice of one head need not be."""
    lse = lse.contiguous()
    return lse.clone() if lse.data_ptr() % 16 else lse


def _layout(q: Tensor, k: Tensor, window: tuple[int, int], sequences: Sequences | None = None) -> Layout:
    if sequences is None:
        return Layout(None, None, q.shape[2], k.shape[2], *window)
    # At a stated maximum of one query, FlashAttention-2 switches to a decoding path with another layout.
    longest = max(2, *sequences.queries), max(sequences.keys)
    return Layout(*sequences.boundaries(len(q), q.device), *longest, *window)


def _to_flash(tensor: Tensor, layout: Layout, padded_size: int | None) -> Tensor:
    tensor = tensor.transpose(1, 2)
    if padded_size and tensor.shape[3] < padded_size:
        tensor = pad(tensor, (0, padded_size - tensor.shape[3]))
    return tensor if layout.cu_queries is None else tensor.flatten(0, 1)


def _from_flash(tensor: Tensor, like: Tensor) -> Tensor:
    """With the batch and head size of `like`."""
    batch, _, _, size = like.shape
    if tensor.shape[-1] != size:
        tensor = tensor[..., :size].contiguous()
    return (tensor if tensor.dim() == 4 else tensor.unflatten(0, (batch, -1))).transpose(1, 2)
