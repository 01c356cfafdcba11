"""Make a recomputation see its modules as their forward left them.

Between forward and backward a program may call `eval()`, switch adapters or rescale them. Without
recomputation that changes no gradient, and so it must change none with it.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

from torch import nn

from ringattn._torch.private import version
from ringattn.memory.layers import replaced

# Integers are left out, since DeepSpeed's hooks count a module's calls in them, across both passes.
_SCALARS = bool, float, str


class ForwardState:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(dict.fromkeys(modules))
        self._settings: list[tuple[nn.Module, str, Any]] = []
        self._parameters: list[tuple[nn.Parameter, bool, int]] = []

    def parameters(self) -> list[nn.Parameter]:
        return list({id(p): p for module in self._modules for p in module.parameters(recurse=False)}.values())

    def record(self) -> None:
        """Call it when the forward has ended."""
        self._settings = [
            (module, name, copy(value))
            for module in self._modules
            for name, value in vars(module).items()
            if _is_setting(value)
        ]
        self._parameters = [(p, p.requires_grad, version(p)) for p in self.parameters()]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """It does nothing before `record`."""
        with ExitStack() as stack:
            for module, name, value in self._settings:
                if not _is_setting(now := vars(module).get(name)) or now != value:
                    stack.enter_context(replaced(module, name, copy(value)))
            for parameter, was_trained, changes in self._parameters:
                if version(parameter) != changes:
                    raise RuntimeError(
                        f"A weight of shape {list(parameter.shape)} was changed in place between forward and "
                        "backward, which computes its layer again. Change it after backward."
                    )
                if parameter.requires_grad != was_trained:
                    stack.callback(parameter.requires_grad_(was_trained).requires_grad_, not was_trained)
            yield


def _is_setting(value: Any) -> bool:
    """A scalar, or some of them, as are PEFT's active adapters and their scales."""
    if type(value) in (list, tuple, dict) and value:
        items = value.values() if isinstance(value, dict) else value
        return all(isinstance(item, (*_SCALARS, int)) for item in items)
    return isinstance(value, _SCALARS)
