"""Propose which of a model's classes are recurrent layers. The census then runs it with them hooked."""

import inspect

from torch import nn

from ringattn.integrations.transformers.recurrent import MIXING

# Functions through which a layer reaches one that ringattn hooks.
_CALLERS = {
    "causal_conv1d_forward": "causal_conv1d_fn",
    "mamba2_scan_forward": "mamba2_chunk_scan",
    "mamba_scan_forward": "mamba_selective_scan",
}


def recurrent_classes(model: nn.Module) -> dict[str, list[str]]:
    """Each with the functions that its `forward` names."""
    found = {}
    for kind in {
        kind for module in model.modules() for kind in type(module).__mro__ if "forward" in vars(kind)
    }:
        code = getattr(inspect.unwrap(vars(kind)["forward"]), "__code__", None)
        if names := {_CALLERS.get(name, name) for name in (code.co_names if code else ())} & MIXING.keys():
            found[kind.__name__] = sorted(names)
    return found
