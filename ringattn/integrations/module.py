"""`attention` as a module, around the local attention that a model already has."""

from typing import Any

from torch import Tensor, nn

from ringattn.api.attention import Options, attention
from ringattn.kernels.registry import KernelLike, check_kernel_argument
from ringattn.sharders import Sharder


class ContextParallelAttention(nn.Module):
    """Runs a local attention across the mesh.

    Args:
        local_attention: A function or module `f(q, k, v, *, is_causal, scale)`, or any other `kernel`
            of `ringattn.attention`. One that returns only `out` needs Ulysses, which "auto" then picks.
        options: Keywords of `ringattn.attention` for every call. A call's own take precedence.
    """

    def __init__(self, local_attention: KernelLike = "auto", **options: Any) -> None:
        super().__init__()
        check_kernel_argument(local_attention)
        known = {*Options.__annotations__, "return_lse"} - {"kernel"}
        if unknown := options.keys() - known:
            raise TypeError(f"Unknown options {sorted(unknown)}; expected any of {sorted(known)}.")
        self.local_attention, self.options = local_attention, options

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, sharder: Sharder | None, **options: Any
    ) -> Any:
        """`sharder` has no default, so that leaving it out cannot quietly attend within one shard."""
        return attention(query, key, value, sharder, kernel=self.local_attention, **self.options | options)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())
