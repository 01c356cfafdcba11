"""Messages in float8. Each group of elements, usually one token's head, is followed by its scale.

A scale is a power of two, so it takes one byte, and quantizing a result again changes nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ringattn.tensors.triton_launcher import Site
from ringattn.tensors.triton_support import is_tested_in_triton

FLOAT8 = torch.float8_e4m3fn
CODE = torch.int8  # What travels, since gloo takes no float8.
LIMIT = torch.finfo(FLOAT8).max + 1  # Anything below it rounds to a finite number.


def codec(group: int, back_to: torch.dtype | None = None) -> Callable[[Tensor], Tensor]:
    """`quantize`, or with `back_to` `dequantize`, for one place in a schedule: fused, if it can be."""
    site = Site()

    def convert(source: Tensor) -> Tensor:
        if not (len(source) and is_tested_in_triton(source.device, back_to or source.dtype)):
            return dequantize(source, group, back_to) if back_to else quantize(source, group)
        groups = len(source) // (group + bool(back_to))
        target = source.new_empty(groups * (group + (not back_to)), dtype=back_to or CODE)
        site.launch(
            (target, source) if back_to else (source, target), [], _describe_launch, groups, group, back_to
        )
        return target

    return convert


def quantize(message: Tensor, group: int) -> Tensor:
    values = message.view(-1, group).float()
    largest = values.abs().amax(1, keepdim=True)
    exponents = torch.frexp(largest / LIMIT).exponent.clamp(-126, 127)
    scales = exponents.float().exp2() + largest * 0  # An infinity becomes NaN, and not the largest float8.
    return torch.cat([(values / scales).to(FLOAT8).view(CODE), exponents.to(CODE)], dim=1).flatten()


def dequantize(codes: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    values, exponents = codes.view(-1, group + 1).split([group, 1], dim=1)
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)  # Rounding may have passed it.
    return (
        (values.view(FLOAT8).float() * exponents.float().exp2()).clamp_(-largest, largest).to(dtype).flatten()
    )


def _describe_launch(groups: int, group: int, back_to: torch.dtype | None) -> tuple[Any, ...]:
    from ringattn.tensors.eight_bit_triton import describe_launch

    return describe_launch(bool(back_to), groups, group, torch.finfo(back_to).max if back_to else LIMIT)
