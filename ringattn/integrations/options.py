"""Check a strategy and kernel when they are given, not at the first forward."""

from typing import Any

from ringattn.api import arguments
from ringattn.comm import Group
from ringattn.kernels.registry import check_kernel_argument
from ringattn.strategies.choice import check_mesh


def check_options(group: Group, strategy: str, kernel: Any) -> None:
    arguments.strategy(strategy)
    check_kernel_argument(kernel)
    check_mesh(strategy, group)
