"""What every layer does first: check its arguments, compare the ranks, and find the fragments."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from ringattn.comm.history import signature
from ringattn.layers.fragments import Fragments
from ringattn.sharders import Sharder
from ringattn.sharders.dtensor import is_dtensor
from ringattn.tensors import protect_tables

P = ParamSpec("P")
T = TypeVar("T")


class Call(NamedTuple):
    fragments: Fragments
    signature: str  # What the ranks must agree on, for the group's history.


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """As `torch.compiler.disable`, which would load the compiler when ringattn is imported."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(
            *args, **kwargs
        )

    return call


def begin(
    name: str,
    sharder: Sharder,
    tensors: dict[str, tuple[Tensor | None, str]],
    options: dict[str, Any],
    check: Callable[[dict[str, int]], None] | None = None,
) -> Call:
    """Raise unless the call is sound: on every rank, if it is the first of its kind with this sharder.

    Each tensor comes with the names of its dimensions, such as "batch tokens heads"; a final "?" lets
    it be None. `check` gets the dimensions' sizes, and raises for whatever else is wrong.
    """
    if not isinstance(sharder, Sharder):
        raise TypeError(
            f"sharder must be a Sharder; got {type(sharder).__name__}. For one device, use mesh=None."
        )
    sharding, error, fields = sharder._sharding, None, {}
    device = getattr(next(iter(tensors.values()))[0], "device", None)
    try:
        sizes = _sizes(tensors, sharder)
        if check:
            check(sizes)
        fields = {key: str(value) for key, value in (sizes | options).items() if key != "tokens"}
        for key, (tensor, _) in tensors.items():
            fields[key] = "None" if tensor is None else _describe(tensor)
    except (TypeError, ValueError) as caught:
        error = caught
    if sharding.must_compare(name):
        sharding.compare(name, fields, error, device)
        sharding.mark_agreed(name)
    if error:
        raise error
    assert device is not None
    protect_tables(device)
    own = signature({"the call": name} | {k: v.removesuffix(_NEEDS_GRAD) for k, v in fields.items()})
    return Call(Fragments.of(sharding, sizes["batch"], device), own + sharding.signature)


_NEEDS_GRAD = " that requires grad"


def _describe(tensor: Tensor) -> str:
    return str(tensor.dtype) + _NEEDS_GRAD * (tensor.requires_grad and torch.is_grad_enabled())


def _sizes(tensors: dict[str, tuple[Tensor | None, str]], sharder: Sharder) -> dict[str, int]:
    sharding, sizes = sharder._sharding, {"tokens": sharder.local_len}
    if sharding.batch is not None:
        sizes["batch"] = sharding.batch
    for name, (tensor, layout) in tensors.items():
        if tensor is None and layout.endswith("?"):
            continue
        if not isinstance(tensor, Tensor) or is_dtensor(tensor) or not tensor.is_floating_point():
            found = tensor.dtype if type(tensor) is Tensor else type(tensor).__name__
            raise TypeError(f"{name} must be a plain floating-point tensor; got {found}.")
        if reason := sharding.group.unreachable_reason(name, tensor.device):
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
