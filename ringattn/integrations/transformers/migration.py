"""Open the models that 0.1.0 and the release before it pickled whole.

Their methods are `partial`s of functions that no longer exist. Those names now lead here, and the first call
of such a model, or `parallelize`, swaps all its old wrappers for today's hooks.
"""

import sys
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from ringattn._torch.modules import CALL_METHODS
from ringattn.integrations.transformers.install import hook, install, remove_wrappers

_PACKAGE = "ringattn.integrations.transformers"
_OLD_NAMES = {
    "forward": ["sharded_forward", "sharded_backbone", "sharded_generate"],
    "link": ["Link"],
    "multimodal": ["sharded_language_model", "positions_by_document"],
    "recurrent": ["sharded_mixer", "_ensure_wrapped"],
    "rotary": ["_Relay"],
    "towers": ["shared_encoding"],
}
_TODAY = {"sharded_forward": "model", "sharded_backbone": "backbone", "sharded_generate": "generate"}
_BOUND = {"sharded_forward": 4, "sharded_backbone": 3, "sharded_generate": 2}  # A partial's own arguments.


class _Old:
    """In place of the old classes, whose objects hold only plain attributes."""

    def parent(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("Call the whole model once, or parallelize it, before you call one of its parts.")

    rotary = parent


def migrate(module: nn.Module) -> None:
    """It does nothing to a model without old wrappers."""
    models = [m for m in module.modules() if any(map(_is_old_model_hook, vars(m).values()))]
    for model in models:
        link = vars(model).pop("_ringattn", None)  # The first release had none.
        for each in model.modules():
            remove_wrappers(each, _is_old)
        takes_whole = getattr(link, "whole_batches", False)
        install(model, "whole" if takes_whole else "shards", getattr(link, "ordinary", "eager"))


def _is_old_model_hook(value: Any) -> bool:
    return isinstance(value, partial) and getattr(value.func, "old_name", None) == "sharded_forward"


def _is_old(wrapper: partial) -> bool:
    function = wrapper.args[0].func if _wraps_call(wrapper) else wrapper.func
    return hasattr(function, "old_name") or isinstance(getattr(function, "__self__", None), _Old)


def _wraps_call(wrapper: partial) -> bool:
    return len(wrapper.args) == 2 and getattr(wrapper.args[1], "__name__", "") in CALL_METHODS


def _old_function(module: str, name: str) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        if name not in _TODAY:
            return _Old().parent(None)
        model, method = args[0], args[_BOUND[name] - 1]
        migrate(model)
        while isinstance(method, partial) and _is_old(method):
            method = method.args[-1]
        return hook(_TODAY[name], model, method, *args[_BOUND[name] :], **kwargs)

    # Under its old name, so that a model which is pickled again before its first call keeps its format.
    call.__module__, call.__name__, call.__qualname__ = module, name, name
    vars(call)["old_name"] = name
    return call


for _file, _names in _OLD_NAMES.items():
    _module = sys.modules.setdefault(f"{_PACKAGE}.{_file}", ModuleType(f"{_PACKAGE}.{_file}"))
    for _name in _names:
        _is_class = _name.lstrip("_")[0].isupper()
        _value = type(_name, (_Old,), {"__module__": _module.__name__}) if _is_class else None
        setattr(_module, _name, _value or _old_function(_module.__name__, _name))
