"""`attention` as a module, around the local attention that a model already has."""

from typing import Any

from torch import Tensor, nn

from ringattn.api.attention import AttentionOptions, attention
from ringattn.kernels.registry import KernelLike, check_kernel_argument
from ringattn.sharders import Sharder


class ContextParallelAttention(nn.Module):
    """A module that runs a local attention across the mesh.

    Args:
        local_attention: A function or module `f(q, k, v, *, is_causal, scale)`, or any other `kernel`
            of `attention`. One that returns no LSE needs Ulysses, which "auto" then picks.
        options: Keywords of `attention` for every call.

    Raises:
        TypeError: An option is unknown, or `local_attention` is not a kernel.
        ValueError: No kernel has this name.

    Example:
        sdpa = torch.nn.functional.scaled_dot_product_attention
        attend = ringattn.ContextParallelAttention(sdpa, is_causal=True)
    """

    def __init__(self, local_attention: KernelLike = "auto", **options: Any) -> None:
        super().__init__()
        check_kernel_argument(local_attention)
        known = {*AttentionOptions.__annotations__, "return_lse"} - {"kernel"}
        if unknown := options.keys() - known:
            raise TypeError(f"Unknown options {sorted(unknown)}; expected any of {sorted(known)}.")
        self.local_attention, self.options = local_attention, options

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, sharder: Sharder | None, **options: Any
    ) -> Any:
        """Call `attention` with this module's kernel and options.

        Args:
            query, key, value: This rank's shards.
            sharder: As for `attention`. It has no default, so that leaving it out cannot silently
                attend within one shard.
            options: Keywords of `attention`, which override the constructor's.

        Returns:
            What `attention` returns.

        Raises:
            TypeError, ValueError: As for `attention`.

        Example:
            sharder = ringattn.ZigzagSharder(mesh, 100)
            q, k, v = torch.randn(3, 1, 4, sharder.local_len, 32, device=device)
            out = attend(q, k, v, sharder)
        """
        return attention(query, key, value, sharder, kernel=self.local_attention, **self.options | options)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())
