"""Check a strategy and kernel when they are given, not at the first forward."""

from typing import Any

from ringattn.comm import Group
from ringattn.frontend import arguments
from ringattn.kernels.registry import check_kernel_argument


def check_options(group: Group, strategy: str, kernel: Any) -> None:
    arguments.strategy(strategy)
    check_kernel_argument(kernel)
    if strategy != "auto" and group.shape and (strategy == "hybrid") != (len(group.shape) == 2):
        raise ValueError(
            f"strategy is {strategy!r} on a {len(group.shape)}-D mesh. 'hybrid' takes a 2-D mesh of shape "
            "(ring, Ulysses), and the other strategies a 1-D one."
        )
