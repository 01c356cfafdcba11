"""What `parallelize` returns for a transformers model that takes own batches."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from ringattn.comm.transport import can_send_and_receive
from ringattn.integrations.transformers.guard import guard_all_models
from ringattn.integrations.transformers.model import TransformersModel
from ringattn.integrations.transformers.own_batches.cost import cost_of
from ringattn.integrations.transformers.own_batches.trainers import guard_stock_trainers
from ringattn.integrations.transformers.parallelism import total


class OwnBatchesModel(TransformersModel):
    """To a training loop, every rank of the mesh is a data-parallel one."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        group, device = self._group, torch.device(self._inner.device)
        if self._dp_group.axes or len(group.axes) > 1:
            raise ValueError("Own batches take a 1-D mesh of all data-parallel ranks, and no dp_mesh.")
        if self._sharder is not None:
            raise ValueError("Own batches have a placement of their own. Leave out sharder=.")
        if (getattr(self._inner, "tp_size", None) or 1) > 1:
            raise ValueError("Own batches do not work with tensor parallelism. Use whole_batches=True.")
        if (
            group.size > 1
            and device.type in group.backends
            and not can_send_and_receive(group.axes[0].group, device)
        ):
            raise ValueError(f"The mesh cannot send and receive on {device.type}. Build it on NCCL.")
        self.parallelism.cost = cost_of(self._inner)

    def _install(self) -> None:
        super()._install()
        guard_all_models()
        guard_stock_trainers()

    def shard_batch(self, batch: Mapping[str, Any], *, num_items_in_batch: Any = None) -> dict[str, Any]:
        raise ValueError("This model takes own batches, which need no sharding. Call model(**batch).")

    def count_labels(self, batches: Iterable[Mapping[str, Any]]) -> int:
        return total(super().count_labels(batches), self._group, self.parallelism.device(self._inner))

    def generate(self, input_ids: Tensor | None = None, **options: Any) -> Any:
        with self.disabled():
            return super().generate(input_ids, **options)

    def sampler(self, dataset: Dataset, **options: Any) -> DistributedSampler:
        return DistributedSampler(dataset, self._group.size, self._group.rank, **options)
