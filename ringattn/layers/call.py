"""What every layer does first: check its arguments, compare the ranks, and find the fragments."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from ringattn.comm.history import signature
from ringattn.layers.fragments import Fragments
from ringattn.sharders import Sharder, plan_of
from ringattn.sharders.dtensor import is_dtensor
from ringattn.sharders.sharder import multiple_in, with_filler, without_filler
from ringattn.tensors import protect_tables


class LayerCall(NamedTuple):
    fragments: Fragments
    signature: str  # What the ranks must agree on, for the group's history.


Tensors = dict[str, tuple[Tensor | None, str]]
Check = Callable[[dict[str, int]], None] | None


Layer = TypeVar("Layer", bound=Callable[..., Any])


def around_filler(*names: str, fill: int = 0) -> Callable[[Layer], Layer]:
    """The layer gets these arguments without the filler of `multiple_of`, and its output gets that back."""

    def decorate(layer: Layer) -> Layer:
        parameters = list(inspect.signature(layer).parameters)

        @wraps(layer)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(parameters, args, strict=False)) | kwargs
            if not isinstance(sharder := given.get("sharder"), Sharder) or multiple_in(sharder) == 1:
                return layer(*args, **kwargs)
            out = layer(
                **given | {name: without_filler(sharder, given[name], 1) for name in given.keys() & names}
            )
            if isinstance(out, Tensor):
                return with_filler(sharder, out, 1, fill)
            return with_filler(sharder, out[0], 1, fill), None

        return cast(Layer, call)

    return decorate


def begin(
    name: str, sharder: Sharder, tensors: Tensors, options: dict[str, Any], check: Check = None
) -> LayerCall:
    own, first = check_call(name, sharder, tensors, options, check), next(iter(tensors.values()))[0]
    assert first is not None
    return LayerCall(plan_of(sharder).derive(Fragments, len(first), first.device), own)


def check_call(name: str, sharder: Sharder, tensors: Tensors, options: dict[str, Any], check: Check) -> str:
    """Raise unless the call is sound: on every rank, if it is the first of its kind with this sharder.

    Each tensor comes with the names of its dimensions, such as "batch tokens heads"; a final "?" lets
    it be None. `check` gets the dimensions' sizes, and raises for whatever else is wrong. It returns the
    call's signature.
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
    return signature({"the call": name} | fields) + plan.signature


def _sizes(tensors: Tensors, sharder: Sharder) -> dict[str, int]:
    plan = plan_of(sharder)
    sizes = {"tokens": plan.local_len}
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
