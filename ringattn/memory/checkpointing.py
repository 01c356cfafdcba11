"""Activation checkpointing that does not compute attention twice."""

from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

import torch.utils.checkpoint

from ringattn.api.kept import Keeper, keeping
from ringattn.memory.offloading import save

T = TypeVar("T")


def checkpoint(function: Callable[..., T], *args: Any, keep_attention: bool = True) -> T:
    """`function(*args)`, which is run again in backward instead of saving its activations.

    Args:
        function: Usually one layer. Every rank of its sharder's mesh must make the same call.
        args: Its arguments. Those that are tensors are saved.
        keep_attention: Keep the output and LSE of each `ringattn.attention` inside, so that the
            recomputation neither computes nor sends anything for it.

    Returns:
        What `function` returns.

    Raises:
        RuntimeError: In backward, if an attention's output was changed in place.

    Example:
        sharder = ringattn.ZigzagSharder(mesh, 100)
        x = torch.randn(1, 4, sharder.local_len, 32, device=device, requires_grad=True)

        def layer(x):
            return x + ringattn.attention(x.sin(), x.cos(), x, sharder, is_causal=True).tanh()

        ringattn.memory.checkpoint(layer, x).sum().backward()
    """
    kept: list[tuple[Any, ...]] = []
    runs = count()

    def keep(attend: Callable[[], Any]) -> Any:
        out, lse, *rest = result = attend()
        kept.append((save(out), save(lse), *rest))
        return result

    def give_back() -> Keeper:
        results = iter(kept)

        def next_result(_: Callable[[], Any]) -> Any:
            out, lse, *rest = next(results)
            return out.load(), lse.load(), *rest

        return next_result

    def run(*inputs: Any) -> T:
        is_recomputation = next(runs) > 0
        with keeping((give_back() if is_recomputation else keep) if keep_attention else None):
            return function(*inputs)

    return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False)
