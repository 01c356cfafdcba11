"""Messages in float8. Each group of elements, usually one token's head, is followed by its scale.

A scale is a power of two, so it takes one byte, and quantizing a result again changes nothing.
"""

import torch
from torch import Tensor

FLOAT8 = torch.float8_e4m3fn
CODE = torch.int8  # What travels, since gloo takes no float8.
_LIMIT = torch.finfo(FLOAT8).max + 1  # Anything below it rounds to a finite number.


def quantize(message: Tensor, group: int) -> Tensor:
    values = message.view(-1, group).float()
    largest = values.abs().amax(1, keepdim=True)
    exponents = torch.frexp(largest / _LIMIT).exponent.clamp(-126, 127)
    scales = exponents.float().exp2() + largest * 0  # An infinity becomes NaN, and not the largest float8.
    return torch.cat([(values / scales).to(FLOAT8).view(CODE), exponents.to(CODE)], dim=1).flatten()


def dequantize(codes: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    values, exponents = codes.view(-1, group + 1).split([group, 1], dim=1)
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)  # Rounding may have passed it.
    return (
        (values.view(FLOAT8).float() * exponents.float().exp2()).clamp_(-largest, largest).to(dtype).flatten()
    )
