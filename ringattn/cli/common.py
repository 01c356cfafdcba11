"""Arguments and tables that the commands share."""

import argparse
import re
from collections.abc import Sequence

import torch

from ringattn.kernels.contract import FLOATS, dtype_name

DTYPES = {dtype_name(dtype): dtype for dtype in FLOATS}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1; got {text!r}")
    return int(text)


def length(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([KM]?)", text.upper())):
        raise argparse.ArgumentTypeError(
            f"expected a number of tokens, such as 4096, 256K or 1.5M; got {text!r}"
        )
    return positive(str(int(float(match[1]) * {"": 1, "K": 2**10, "M": 2**20}[match[2]])))


def add_tensor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="default: %(default)s")
    parser.add_argument("--head-size", type=positive, default=128, help="default: %(default)s")


def dtype(arguments: argparse.Namespace) -> torch.dtype:
    return DTYPES[arguments.dtype]


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join(line(row, widths) for row in rows)


def line(cells: Sequence[object], widths: Sequence[int]) -> str:
    return "  ".join(str(cell).ljust(width) for cell, width in zip(cells, widths, strict=False)).rstrip()
