"""Which of a model's modules and hooks are the libraries' own. A class's name plays no part in that."""

from functools import cache
from pkgutil import resolve_name
from typing import Any

from torch import nn


def hooks_of(module: nn.Module) -> list[Any]:
    """The innermost comes first."""
    registry = vars(module).get("_diffusers_hook")
    return list(registry.hooks.values()) if registry else []


def behaviour_of(kind: type) -> type:
    """The nearest class that defines a method. A subclass that defines none behaves as that one does."""
    return next(base for base in kind.__mro__ if any(map(callable, vars(base).values())))


@cache
def stock_hook(path: str) -> Any:
    """One of diffusers' hook classes, or no class if this release lacks it."""
    try:
        return resolve_name(f"diffusers.hooks.{path}")
    except (ImportError, AttributeError):
        return ()


def classes_of(modules: dict[str, nn.Module]) -> list[tuple[str, type]]:
    """The classes of the modules and of their hooks, each with its module's name."""
    return [(name, type(part)) for name, module in modules.items() for part in (module, *hooks_of(module))]


def is_stock(kind: type) -> bool:
    """FSDP2 makes a subclass that adds nothing to the computation."""
    if issubclass(kind, nn.Module):
        kind = next(base for base in kind.__mro__ if "forward" in vars(base))
    return behaviour_of(kind).__module__.partition(".")[0] in ("diffusers", "peft", "torch")
