"""Notice attention under `context_parallel` over a sequence that is whole on every rank, such as text.

If that is as long as a shard, no shape shows it, but its values do: they are the same on all ranks. Reading
them waits for the GPU, so the ranks compare a region's calls together, before backward or at its end.
"""

import torch
from torch import Tensor

from ringattn._torch.private import is_fake, unseen_by_modes
from ringattn.comm import Group
from ringattn.tensors import is_capturing

_TOKENS, _FEATURES = 64, 4  # Of each query, key and value, so many are compared.
_MOST_CALLS = 256  # A region may be open for a whole program.
_ROUNDING = 0.01


class WholeInputs:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._samples: list[list[Tensor]] = []  # Of each call's query, key and value.
        self._depends_on_order: list[bool] = []

    def note(self, query: Tensor, key: Tensor, value: Tensor, depends_on_order: bool) -> None:
        """Without a mask or positions, attention to several copies of the keys is attention to one."""
        if query.is_meta or is_fake(query) or is_capturing(query.device) or type(query) is not Tensor:
            return
        with unseen_by_modes():  # A selective checkpoint must see the same operators in recomputation.
            self._samples.append([_sample(tensor) for tensor in (query, key, value)])
        self._depends_on_order.append(depends_on_order)
        if len(self._samples) == _MOST_CALLS:
            self.compare()

    def compare(self) -> None:
        calls, suspects, self._samples, self._depends_on_order = self._samples, self._depends_on_order, [], []
        if not any(suspects):
            return
        with unseen_by_modes():
            own = torch.nn.utils.rnn.pad_sequence(
                [(s - s[0]).flatten() for call in calls for s in call], True
            )
            samples = (
                self._group.all_gather(own.to(self._group.control_device(own.device))).cpu().nan_to_num()
            )
            spread, size = (samples - samples[0]).abs().sum(2).amax(0), samples[0].abs().sum(1)
            # A tensor whose tokens are all alike is neither. It has no order to get wrong.
            whole, sharded = (spread < _ROUNDING * size).view(-1, 3).tolist(), spread > _ROUNDING * size
            if not sharded.any():  # Nothing tells this from a sequence whose shards happen to be equal.
                return
        for number, (is_suspect, (query, key, value)) in enumerate(zip(suspects, whole, strict=True)):
            if is_suspect and (query or (key and value)):
                raise ValueError(
                    f"The {'queries' if query else 'keys and values'} of attention call {number} in this "
                    "context_parallel are the same on every rank, so they were taken for shards and are not. "
                    "For a sequence that is whole on every rank, such as text, put the call in "
                    "`with ringattn.context_parallel(None):`. If the shards really are equal, as when each "
                    "rank makes up data from one seed, shard one whole tensor instead."
                )


def _sample(tensor: Tensor) -> Tensor:
    """`[tokens, features]`, summed over samples and heads."""
    step = tensor.shape[-2] // _TOKENS + 1
    return tensor.detach()[None, ..., ::step, :_FEATURES].sum(
        tuple(range(tensor.dim() - 1)), dtype=torch.float32
    )
