"""What every layer does first: check its arguments, compare the ranks, and find the fragments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn.comm.history import signature
from ringattn.layers.fragments import Fragments
from ringattn.sharders import Sharder, plan_of
from ringattn.sharders.dtensor import is_dtensor
from ringattn.tensors import protect_tables


class LayerCall(NamedTuple):
    fragments: Fragments
    signature: str  # What the ranks must agree on, for the group's history.


def begin(
    name: str,
    sharder: Sharder,
    tensors: dict[str, tuple[Tensor | None, str]],
    options: dict[str, Any],
    check: Callable[[dict[str, int]], None] | None = None,
) -> LayerCall:
    """Raise unless the call is sound: on every rank, if it is the first of its kind with this sharder.

    Each tensor comes with the names of its dimensions, such as "batch tokens heads"; a final "?" lets
    it be None. `check` gets the dimensions' sizes, and raises for whatever else is wrong.
    """
    if not isinstance(sharder, Sharder):
        raise TypeError(
            f"sharder must be a Sharder; got {type(sharder).__name__}. For one device, use mesh=None."
        )
    plan, device = plan_of(sharder), getattr(next(iter(tensors.values()))[0], "device", None)
    with plan.agreement(name, device) as compared:
        sizes = _sizes(tensors, sharder)
        if check:
            check(sizes)
        fields = {key: value for key, value in (sizes | options).items() if key != "tokens"}
        fields |= {key: getattr(tensor, "dtype", None) for key, (tensor, _) in tensors.items()}
        if compared:
            trained = [key for key, (tensor, _) in tensors.items() if getattr(tensor, "requires_grad", False)]
            compared.update({key: str(value) for key, value in fields.items()})
            compared["what requires grad"] = str(trained if torch.is_grad_enabled() else [])
    plan.mark_agreed(name)
    assert device is not None
    protect_tables(device)
    own = signature({"the call": name} | fields) + plan.signature
    return LayerCall(plan.derive(Fragments, sizes["batch"], device), own)


def _sizes(tensors: dict[str, tuple[Tensor | None, str]], sharder: Sharder) -> dict[str, int]:
    plan, sizes = plan_of(sharder), {"tokens": sharder.local_len}
    if plan.batch is not None:
        sizes["batch"] = plan.batch
    for name, (tensor, layout) in tensors.items():
        if tensor is None and layout.endswith("?"):
            continue
        if not isinstance(tensor, Tensor) or is_dtensor(tensor) or not tensor.is_floating_point():
            found = tensor.dtype if type(tensor) is Tensor else type(tensor).__name__
            raise TypeError(f"{name} must be a plain floating-point tensor; got {found}.")
        if reason := plan.group.unreachable_reason(name, tensor.device):
            raise ValueError(reason)
        dims = layout.removesuffix("?").split()
        found_sizes = dict(zip(dims, tensor.shape, strict=False))
        if tensor.dim() != len(dims) or any(
            size != sizes.get(dim, size or 1) for dim, size in found_sizes.items()
        ):
            expected = ", ".join(f"{dim}={sizes[dim]}" if dim in sizes else dim for dim in dims)
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; expected [{expected}], where tokens are this rank's."
            )
        sizes |= found_sizes
    return sizes


def require_multiple(sizes: dict[str, int], many: str, few: str) -> None:
    if sizes[many] % sizes[few]:
        raise ValueError(f"{many} is {sizes[many]}; expected a multiple of {few}, which is {sizes[few]}.")
