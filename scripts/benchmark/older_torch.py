"""Lets torchtitan's attention run on torch 2.11. The rest of torchtitan needs a nightly build."""

import inspect
import sys
from importlib.util import find_spec, module_from_spec
from typing import Any

import torch
from torch.nn.attention import flex_attention


def admit_torchtitans_attention() -> None:
    if "torchtitan.models.common" in sys.modules:
        return
    _drop(torch, "compile", "recompile_limit")
    _drop(flex_attention, "create_block_mask", "separate_full_blocks")  # Older releases always do.
    package = find_spec("torchtitan.models.common")
    assert package is not None
    sys.modules[package.name] = module_from_spec(package)  # Without running it, which imports the rest.


def _drop(owner: Any, name: str, keyword: str) -> None:
    function = getattr(owner, name)

    def older(*args: Any, **options: Any) -> Any:
        options.pop(keyword, None)
        return function(*args, **options)

    if keyword not in inspect.signature(function).parameters:
        setattr(owner, name, older)
