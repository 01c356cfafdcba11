from typing import NamedTuple

from torch import Tensor

from ringattn.rows import Rows


class Part(NamedTuple):
    """A partial result for some rows: an output with its log-sum-exp, or a gradient without."""

    rows: Rows
    value: Tensor
    lse: Tensor | None = None
