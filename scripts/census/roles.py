"""Propose which of a model's classes need a hook. The census then runs it with them hooked."""

import inspect

from torch import nn

from ringattn.integrations.transformers.indexed.functions import SELECTIONS
from ringattn.integrations.transformers.recurrent import MIXING

# Functions through which a layer reaches one that ringattn hooks.
_CALLERS = {
    "causal_conv1d_forward": "causal_conv1d_fn",
    "mamba2_scan_forward": "mamba2_chunk_scan",
    "mamba_scan_forward": "mamba_selective_scan",
}
# By role, sets of names. A `forward` that has all of one set has the role.
_SIGNS = {
    "latent": [{"expand_kv"}],
    "indexer": [{"update_compressed_states", name} for name in SELECTIONS],
    "block indexer": [{"update_compressed_states", "select_topk_indices", "topk_blocks"}],
    "compressed attention": [{"compressor", "sinks"}],
    "n-grams": [{"get_conv_state", "ngram_size", "context_len"}],
}


def recurrent_classes(model: nn.Module) -> dict[str, list[str]]:
    """Each with the functions that it names."""
    found = {}
    for kind in _classes(model):
        names = _names_in(kind, "forward") | _names_in(kind, "_short_conv")
        if functions := {_CALLERS.get(name, name) for name in names} & MIXING.keys():
            found[kind.__name__] = sorted(functions)
    return found


def roles(model: nn.Module) -> dict[str, str]:
    return {
        kind.__name__: role
        for kind in _classes(model)
        for role, signs in _SIGNS.items()
        if any(names <= _names_in(kind, "forward") for names in signs)
    }


def _classes(model: nn.Module) -> set[type]:
    return {kind for module in model.modules() for kind in type(module).__mro__ if "forward" in vars(kind)}


def _names_in(kind: type, method: str) -> set[str]:
    code = getattr(inspect.unwrap(vars(kind).get(method)), "__code__", None)
    return set(code.co_names if code else ())
