"""List the kernels: which fit a configuration on this machine, why not, and which one "auto" takes."""

import argparse

from ringattn.api.explain import list_kernels
from ringattn.cli import common
from ringattn.kernels.contract import OPTIONS, usable_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: the GPU if there is one")
    common.add_tensor_arguments(parser)
    parser.add_argument("--value-size", type=common.positive, help="default: the head size")
    parser.add_argument("--options", nargs="+", choices=OPTIONS, default=(), help="score modifiers in use")
    parser.add_argument("--ragged", action="store_true", help="documents, padding or a window")
    parser.add_argument("--inference", action="store_true", help="no backward")


def run(arguments: argparse.Namespace) -> int:
    device = usable_device(arguments.device)
    fits = list_kernels(
        device=device,
        dtype=common.dtype(arguments),
        head_size=arguments.head_size,
        value_size=arguments.value_size,
        options=arguments.options,
        ragged=arguments.ragged,
        backward=not arguments.inference,
    )
    passes = "forward" if arguments.inference else "forward and backward"
    print(f"{device}, {arguments.dtype}, head size {arguments.head_size}, {passes}\n")
    rows = [
        (f.name, "yes" if f.fits else "no", '"auto" takes it' if f.chosen else f.reason or "") for f in fits
    ]
    print(common.table([("kernel", "fits", ""), *rows]))
    return 0
