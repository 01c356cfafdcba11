"""accelerate for ranks that share batches.

A group is the ranks that load the same batches and get the same outputs: those of context and of tensor
parallelism. Loaders deal batches over the groups, and gathers take one rank of each. Everything else, such
as who writes a checkpoint and who averages gradients, counts processes, as without ringattn.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import accelerate.utils
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset


class GroupAccelerator(Accelerator):
    def __init__(self, accelerator: Accelerator, group_of_rank: list[int]) -> None:
        """It takes over from the `accelerator` that the `Trainer` has built."""
        if accelerator.dispatch_batches:
            raise ValueError(
                "dispatch_batches would give the ranks of a group different batches. Leave it off."
            )
        self.__dict__.update(vars(accelerator))
        self.dataloader_config.dispatch_batches = False
        self.num_groups = len(set(group_of_rank))
        self.group_index = group_of_rank[self.process_index]
        self.group_size = self.num_processes // self.num_groups
        self._leaders = [group_of_rank.index(group) for group in range(self.num_groups)]

    def gather(self, tensor: Any) -> Any:
        def of_leaders(everyones: Tensor) -> Tensor:
            if self.num_processes == 1:
                return everyones
            by_rank = everyones.unflatten(0, (self.num_processes, len(everyones) // self.num_processes))
            return by_rank[self._leaders].flatten(0, 1)

        return accelerate.utils.recursively_apply(of_leaders, accelerate.utils.gather(tensor))

    def gather_object(self, items: Any) -> list[Any]:
        everyones = accelerate.utils.gather_object([items])
        return [item for rank in self._leaders for item in everyones[rank]]

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self.num_processes == 1 or (not use_gather_object and _has_only_tensors(input_data)):
            return super().gather_for_metrics(input_data, use_gather_object)
        # accelerate gathers objects from every rank, so only the leaders may give theirs.
        is_leader = self.process_index in self._leaders
        return super().gather_for_metrics(input_data if is_leader else [], use_gather_object=True)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        copies = self.group_size if reduction == "sum" else 1

        def once(total: Tensor) -> Tensor:
            return total / copies if total.is_floating_point() else total // copies

        return accelerate.utils.recursively_apply(once, super().reduce(tensor, reduction, scale))

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> Any:
        seed_worker = data_loader.worker_init_fn
        if isinstance(seed_worker, partial) and "rank" in seed_worker.keywords:
            # A collator that draws masks must draw the same ones on all ranks of a group.
            data_loader.worker_init_fn = partial(seed_worker, rank=self.group_index)
        return Accelerator.prepare_data_loader(CountingGroups(self), data_loader, *args, **kwargs)

    def prepare_model(self, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        was_prepared = getattr(model, "_is_accelerate_prepared", False)
        prepared = super().prepare_model(model, device_placement, evaluation_mode)
        if evaluation_mode and not was_prepared:  # Or training would later go without DDP.
            prepared._is_accelerate_prepared = False
        return prepared


class CountingGroups:
    """What a loader and a trainer's loss see: plain data parallelism over the groups.

    Its methods are the accelerator's own, so accelerate itself never sees these counts.
    """

    parallelism_config = None

    def __init__(self, accelerator: GroupAccelerator) -> None:
        self._accelerator = accelerator
        self.num_processes, self.process_index = accelerator.num_groups, accelerator.group_index

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def _prepare_device_mesh(self) -> None:
        """With a mesh, accelerate's loader would work out the counts again."""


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
