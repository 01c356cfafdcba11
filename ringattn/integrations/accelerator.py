"""Make accelerate take each context-parallel group for one data-parallel process.

The ranks of a group load the same batches and get the same outputs. So loaders deal batches over the
groups, and metrics are gathered over them. Only the gradients are still averaged over all ranks.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import accelerate.utils
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ringattn.comm import Group


class GroupAccelerator(Accelerator):
    _groups: Group  # This rank's line across the groups.
    _leaders: list[int]  # Each group's first rank.

    @staticmethod
    def convert(accelerator: Any, group: Group, dp_group: Group) -> None:
        """In place, since the `Trainer` builds its own."""
        if group.size * dp_group.size != accelerator.num_processes:
            raise ValueError(
                f"mesh and dp_mesh cover {group.size * dp_group.size} ranks, but the Trainer averages "
                f"gradients over {accelerator.num_processes}. Pass the other ranks to parallelize as dp_mesh."
            )
        if accelerator.dispatch_batches:
            raise ValueError(
                "dispatch_batches would give the ranks of a group different batches. Leave it off."
            )
        accelerator.dataloader_config.dispatch_batches = False
        places = accelerate.utils.gather_object([(group.rank, dp_group.rank)])
        accelerator.__class__ = GroupAccelerator
        accelerator._groups = dp_group
        accelerator._leaders = [places.index((0, number)) for number in range(dp_group.size)]

    @property
    def num_processes(self) -> int:
        return self._groups.size

    @property
    def process_index(self) -> int:
        return self._groups.rank

    def gather(self, tensor: Any) -> Any:
        def of_leaders(everyones: Tensor) -> Tensor:
            ranks = self.state.num_processes
            if ranks == 1:
                return everyones
            return everyones.unflatten(0, (ranks, len(everyones) // ranks))[self._leaders].flatten(0, 1)

        return accelerate.utils.recursively_apply(of_leaders, accelerate.utils.gather(tensor))

    def gather_object(self, items: Any) -> list[Any]:
        everyones = accelerate.utils.gather_object([items])
        return [item for rank in self._leaders for item in everyones[rank]]

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self.state.num_processes == 1 or (not use_gather_object and _has_only_tensors(input_data)):
            return super().gather_for_metrics(input_data, use_gather_object)
        # accelerate gathers objects from every rank, so only the leaders may give theirs.
        is_leader = self.state.process_index in self._leaders
        return super().gather_for_metrics(input_data if is_leader else [], use_gather_object=True)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        copies = self.state.num_processes // self.num_processes if reduction == "sum" else 1

        def once(total: Tensor) -> Tensor:
            return total / copies if total.is_floating_point() else total // copies

        return accelerate.utils.recursively_apply(once, super().reduce(tensor, reduction, scale))

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> Any:
        seed_worker = data_loader.worker_init_fn
        if (
            isinstance(seed_worker, partial) and "rank" in seed_worker.keywords
        ):  # For collators that draw masks.
            data_loader.worker_init_fn = partial(seed_worker, rank=self.process_index)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def prepare_model(self, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        was_prepared = getattr(model, "_is_accelerate_prepared", False)
        prepared = super().prepare_model(model, device_placement, evaluation_mode)
        if evaluation_mode and not was_prepared:  # Or training would later go without DDP.
            prepared._is_accelerate_prepared = False
        return prepared


def _has_only_tensors(data: Any) -> bool:
    try:
        accelerate.utils.recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


class Stream(IterableDataset):
    """Hides a streamed dataset's files, so that accelerate deals it in one process's order."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        return iter(self._dataset)

    def set_epoch(self, epoch: int) -> None:
        self._dataset.set_epoch(epoch)
