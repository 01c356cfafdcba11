"""Which code is known to be exact on a shard: transformers' own, as far as the census has run it.

`python -m scripts.census` writes the table. Whatever it does not vouch for gets a trial run.
"""

import inspect
import json
from collections.abc import Container, Iterable, Iterator
from functools import partial
from importlib.resources import files
from types import FunctionType
from typing import Any, TypedDict

import transformers
from torch import nn

from ringattn._torch.modules import forward_hooks


class Table(TypedDict):
    transformers: list[str]  # The releases that `layers` holds for.
    layers: dict[str, list[str]]  # By model type, the classes whose `forward` ran.
    recurrent: dict[str, list[str]]  # By class of recurrent layer, the functions that mix its tokens.
    roles: dict[str, str]  # By class, the hook in `layer_hooks.py` that another kind of layer needs.


TABLE: Table = json.loads(files(__package__).joinpath("known_models.json").read_text("utf-8"))
# The last three only wrap a `forward`: to offload it, to offer it a kernel, or to shard it.
_STOCK_PACKAGES = {"builtins", "abc", "typing", "torch", "transformers", "accelerate", "kernels", "ringattn"}
# Their layers keep no activation, and their losses depend on no data but the labels.
_LIBRARIES = {*_STOCK_PACKAGES, "peft", "trl", "deepspeed", "liger_kernel"}


def is_known(model: Any) -> bool:
    layers = TABLE["layers"].get(model.config.model_type, ())
    return (
        transformers.__version__ in TABLE["transformers"]
        and all(is_stock(module) and layer_name(module) in layers for module in model.modules())
        and has_stock_loss(model)
    )


def is_stock(module: nn.Module) -> bool:
    """Whether nobody has subclassed it, replaced its `forward`, or given it their own accelerate hook."""
    functions = _forward_code(module)
    return (
        all(_is_stock_code(each) for each in (*type(module).__mro__, *functions))
        and functions[-1] is list(_unwrapped(type(module).forward))[-1]
    )


def is_library_code(module: nn.Module) -> bool:
    """Whether its `forward`, and any loss that it calls, come from libraries that ringattn is tested with."""
    code = [type(module).forward, *_forward_code(module)]
    if hasattr(type(module), "loss_function"):
        code += _loss_functions(module)
    return all(_package_of(each) in _LIBRARIES for each in code)


def has_users_code(owner: nn.Module, parts: list[nn.Module]) -> bool:
    """Whether a user has replaced the code of the owner or a part, or put a forward hook on a part."""
    return bool(users_hooks(parts)) or not all(map(is_library_code, (owner, *parts)))


def has_stock_loss(model: Any) -> bool:
    return all(map(_is_stock_code, _loss_functions(model)))


def users_hooks(modules: Iterable[nn.Module]) -> dict[int, Any]:
    """The forward hooks that may read or change activations. transformers' and DeepSpeed's only do chores."""
    return {
        number: hook
        for module in modules
        for number, hook in forward_hooks(module).items()
        if _package_of(next(_unwrapped(hook))) not in (*_STOCK_PACKAGES - {"builtins"}, "deepspeed")
    }


def layer_name(module: nn.Module) -> str:
    """That of the class which defines `forward`, since FSDP2 gives a module a subclass."""
    return next(kind for kind in type(module).__mro__ if "forward" in vars(kind)).__name__


def mixing_functions(module: nn.Module) -> tuple[list[str], dict[str, Any]] | None:
    """For a recurrent layer: the functions that mix its tokens, and the globals in which it finds them."""
    kind = _listed_class(module, TABLE["recurrent"])
    return kind and (TABLE["recurrent"][kind.__name__], vars(inspect.getmodule(kind)))


def role_of(module: nn.Module) -> str | None:
    kind = _listed_class(module, TABLE["roles"])
    return kind and TABLE["roles"][kind.__name__]


def namespace_of(module: nn.Module) -> dict[str, Any]:
    """The globals of the modeling file that a layer with a role comes from."""
    return vars(inspect.getmodule(_listed_class(module, TABLE["roles"])))


def _listed_class(module: nn.Module, names: Container[str]) -> Any:
    return next((k for k in type(module).__mro__ if k.__name__ in names and _is_stock_code(k)), None)


def fingerprint(model: Any) -> tuple[Any, ...]:
    """It changes when a layer, a `forward`, an accelerate hook or the loss is replaced."""

    def code_of(functions: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(getattr(function, "__code__", type(function)) for function in functions)

    layers = ((type(module), code_of(_forward_code(module))) for module in model.modules())
    return *layers, code_of(_loss_functions(model))


def _forward_code(module: nn.Module) -> list[Any]:
    """Its accelerate hooks, which a user may have written, and then its `forward` from the outside in."""
    return [*_accelerate_hooks(vars(module).get("_hf_hook")), *_unwrapped(module.forward)]


def _accelerate_hooks(hook: Any) -> Iterator[Any]:
    if hook is not None:
        yield hook
        for inner in getattr(hook, "hooks", ()):  # A `SequentialHook` holds others.
            yield from _accelerate_hooks(inner)


def _loss_functions(model: Any) -> Iterable[Any]:
    return () if model.base_model is model and not model.can_generate() else _unwrapped(model.loss_function)


def _unwrapped(function: Any) -> Iterator[Any]:
    """A function, and then each that it says it wraps."""
    while function is not None:
        plain = getattr(function, "__func__", function)
        yield plain.func if isinstance(plain, partial) else plain
        function = getattr(plain, "__wrapped__", None)


def _is_stock_code(code: Any) -> bool:
    return _package_of(code) in _STOCK_PACKAGES


def _package_of(code: Any) -> str:
    # `functools.wraps` copies a function's `__module__`, but not its globals.
    name = code.__globals__.get("__name__", "") if isinstance(code, FunctionType) else None
    if name is None:
        name = (code if isinstance(code, type) else type(code)).__module__
    return name.partition(".")[0]
