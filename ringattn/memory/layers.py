"""Find any model's layers, and step into their calls for the length of one forward."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from ringattn._torch.modules import checkpoint_switches, unwrapped


def layers_of(module: nn.Module) -> list[nn.Module]:
    """The items of its outermost `ModuleList`s, from inside any wrapper that compiles or checkpoints."""
    found = []
    for child in module.children():
        is_layer = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        found += [unwrapped(child)] if is_layer else layers_of(child)
    return list(dict.fromkeys(found))


@contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    attributes, missing = vars(owner), object()
    original, attributes[name] = attributes.get(name, missing), value
    try:
        yield
    finally:
        if original is missing:
            attributes.pop(name, None)
        else:
            attributes[name] = original


@contextmanager
def around(module: nn.Module, wrapper: Callable[..., Any], *names: str) -> Iterator[None]:
    """These methods, by default `forward`, become `wrapper(method, *args, **kwargs)`."""
    with ExitStack() as stack:
        for name in names or ["forward"]:
            if method := getattr(module, name):
                call: Any = partial(wrapper, method)
                call.__wrapped__ = method  # So that a user's code can still be found under it.
                stack.enter_context(replaced(module, name, call))
        yield


def is_checkpointed(model: nn.Module) -> bool:
    """Whether its user has switched checkpointing on, in transformers', diffusers' or torch's way."""
    return any(module.training and checkpoint_switches(module) for module in model.modules())


@contextmanager
def without_other_checkpoints(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            for name, off in checkpoint_switches(module).items():
                stack.enter_context(replaced(module, name, off))
        yield
