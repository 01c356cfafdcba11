"""TRL's fused head, which returns each target's log-probability in place of the logits.

Given labels that are not shifted, it drops the last token from all that it takes and returns. A shard's
labels are always shifted, so that is done here instead.
"""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

FUSED = "fused_lm_head"  # The keyword that switches it on.
SCORED_IDS = ("support_ids", "score_ids")  # Its inputs that go with the labels.


def as_if_shifted(batch: Mapping[str, Any]) -> dict[str, Any]:
    ids = {name: batch[name] for name in SCORED_IDS if isinstance(batch.get(name), Tensor)}
    return {**batch, **{name: F.pad(each[:, 1:], (0, 0, 0, 1), value=-1) for name, each in ids.items()}}


def without_last(output: Any) -> Any:
    return type(output)(**{name: each[:, :-1] if each.dim() > 1 else each for name, each in output.items()})
