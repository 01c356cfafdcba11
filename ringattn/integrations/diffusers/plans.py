"""Which tensors a model shards and gathers, and where, as derived from its `_cp_plan`.

Image or video tokens are sharded. Unlike in diffusers' own context parallelism, text stays whole on
every rank. Joint attention therefore keeps the order that masks are written in, and cross-attention
to text needs no communication.
"""

import inspect
import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import diffusers
from torch import nn

from ringattn.integrations.diffusers.overrides import OVERRIDES, Override
from ringattn.integrations.diffusers.stock import classes_of, is_stock

# What torch.compile and the checkpoint wrapper add to a module's name.
_WRAPPERS = re.compile(r"\.(_orig_mod|_checkpoint_wrapped_module)\b")
# diffusers' conventions: for arguments that hold text, and for the lists of a model's main blocks.
_TEXT = re.compile(r"encoder_|^txt_|^text_")
_IN_BLOCK = re.compile(r"(\w*blocks|layers)\.\d+\.")

AttentionKind = Literal["sharded", "whole queries", "local"]


class Split(NamedTuple):
    dim: int
    only_with_dims: int | None = None  # A timestep has a token dimension only if it has two dimensions.


@dataclass
class Rule:
    """What happens around one module. Results are named by their index."""

    parameters: list[str]
    inputs: dict[str, Split] = field(default_factory=dict)
    outputs: dict[int, Split] = field(default_factory=dict)
    gathered: dict[int, int] = field(default_factory=dict)  # The token dimension of each result.


class ModelPlan:
    """`rules` and `attention` are by the names that `modules_of` gives.

    `earlier` is the plan from before the model's modules changed.
    """

    def __init__(self, model: nn.Module, earlier: "ModelPlan | None" = None) -> None:
        known = [
            entry for name, entry in OVERRIDES.items() if isinstance(model, getattr(diffusers, name, ()))
        ]
        self.override = override = known[0] if known else Override()
        self.is_guessed = not known  # Its attention is then checked on the first call.
        self.rules: dict[str, Rule] = {}
        modules = modules_of(model)
        self.classes = classes_of(modules)
        # Any other model is run before it is trusted.
        self.is_trusted = bool(known) and all(is_stock(kind) for _, kind in self.classes)

        if override.replaces_plan:
            self._rule("proj_out", modules).gathered[0] = 1
        else:
            for pattern, entry in (getattr(model, "_cp_plan", None) or {}).items():
                for name in _matching(pattern, modules):
                    _add_entry(self._rule(name, modules), entry)
        for pattern, dims in override.shard.items():
            for name in _matching(pattern, modules):
                for key, dim in dims.items():
                    _set_split(self._rule(name, modules), key, None if dim is None else Split(dim))
        if earlier:  # An adapter or a wrapper in a module's place hides the names of its parameters.
            self.rules |= {name: rule for name, rule in earlier.rules.items() if name in modules}

        self.attention = {
            name: self._kind(name, module) for name, module in modules.items() if hasattr(module, "processor")
        }
        if not (any(rule.gathered for rule in self.rules.values()) and "sharded" in self.attention.values()):
            raise ValueError(
                f"{type(model).__name__} cannot be made context-parallel: that takes a _cp_plan, which says "
                "which of its tensors hold tokens, and blocks with diffusers' attention processors. Give it "
                "a _cp_plan or upgrade diffusers, or shard it yourself with ringattn.context_parallel."
            )

    def _rule(self, name: str, modules: dict[str, nn.Module]) -> Rule:
        return self.rules.setdefault(name, Rule(parameter_names(modules[name])))

    def _kind(self, name: str, module: nn.Module) -> AttentionKind:
        own_name = name.rpartition(".")[2]
        if own_name in self.override.whole_queries:
            return "whole queries"
        to_text = own_name in ("attn2", "cross_attn") or getattr(module, "is_cross_attention", False)
        is_local = to_text or own_name in self.override.local_attention or not _IN_BLOCK.match(name)
        return "local" if is_local else "sharded"


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """By their names without wrappers. A wrapper and its module then have one name, and the inner wins."""
    return {_WRAPPERS.sub("", name): module for name, module in model.named_modules()}


def parameter_names(module: nn.Module) -> list[str]:
    """Of the class's `forward`, since a hook may hide the signature of the module's own."""
    return list(inspect.signature(type(module).forward).parameters)[1:]


def _matching(pattern: str, modules: dict[str, nn.Module]) -> list[str]:
    return list(filter(re.compile(re.escape(pattern).replace(r"\*", r"\d+")).fullmatch, modules))


def _add_entry(rule: Rule, entry: Any) -> None:
    """An entry of a `_cp_plan` is a dict of what to split, or what to gather of each result."""
    if not isinstance(entry, dict):
        outputs = entry if isinstance(entry, list | tuple) else [entry]
        rule.gathered |= {i: output.gather_dim for i, output in enumerate(outputs) if output is not None}
        return
    for key, given in entry.items():
        if isinstance(key, str) and _TEXT.search(key):
            continue
        items = given if isinstance(given, list | tuple) else [given]
        split, *others = {Split(item.split_dim, item.expected_dims) for item in items}
        if others:
            raise ValueError(
                f"The model's _cp_plan splits the items of {key} differently, as ringattn cannot."
            )
        _set_split(rule, key, split)


def _set_split(rule: Rule, key: str | int, split: Split | None) -> None:
    splits: dict[Any, Split] = rule.inputs if isinstance(key, str) else rule.outputs
    if split is None:
        splits.pop(key, None)
    else:
        splits[key] = split
