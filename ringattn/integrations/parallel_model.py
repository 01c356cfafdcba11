"""What `parallelize` returns. Each library of models has a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, DistributedSampler

from ringattn.comm import Group, Mesh
from ringattn.integrations.options import check_options
from ringattn.integrations.verify import compare_runs
from ringattn.sharders import Sharder

Run = Callable[[], Tensor]

_TRANSFORMERS_ONLY = "{} is for transformers models. A diffusers model takes and returns whole tensors."


class ContextParallelModel(ABC):
    """Building one checks the model and changes nothing; `_install` changes it."""

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        dp_mesh: Mesh,
        options: dict[str, Any],
        sharder: Callable[..., Sharder] | None,
    ) -> None:
        # This only checks the model. `_install` changes it, once all ranks have passed the checks.
        self._group, self._dp_group = Group.of(mesh), Group.of(dp_mesh)
        ranks, dp_ranks = (
            {r for axis in g.axes for r in axis.members} for g in (self._group, self._dp_group)
        )
        if len(ranks & dp_ranks) > 1:
            raise ValueError(
                f"mesh and dp_mesh share ranks {sorted(ranks & dp_ranks)}. Pass different dimensions of one "
                'DeviceMesh, such as mesh["cp"] and dp_mesh=mesh["dp"].'
            )
        if sharder is not None and not callable(sharder):
            raise TypeError(
                f"sharder must be a class such as ringattn.ZigzagSharder, since each batch gets its own; "
                f"got {sharder!r}."
            )
        check_options(self._group, **options)
        if any(map(is_wrapped, model.modules())):
            raise ValueError(
                "The model is already context-parallel. Call parallelize once, and keep its result."
            )
        self._model, self._mesh, self._options, self._sharder = model, mesh, options, sharder

    def shard_batch(
        self, batch: Mapping[str, Any], *, num_items_in_batch: int | Tensor | None = None
    ) -> dict[str, Any]:
        raise TypeError(_TRANSFORMERS_ONLY.format("shard_batch"))

    def count_labels(self, batches: Iterable[Mapping[str, Any]]) -> int:
        raise TypeError(_TRANSFORMERS_ONLY.format("count_labels"))

    def unshard(self, tensor: Tensor, shard: Mapping[str, Any], dim: int = 1) -> Tensor:
        raise TypeError(_TRANSFORMERS_ONLY.format("unshard"))

    def sampler(self, dataset: Dataset, **options: Any) -> DistributedSampler:
        """A `DistributedSampler` over `dp_mesh`: a context-parallel group gets the same samples."""
        return DistributedSampler(dataset, self._dp_group.size, self._dp_group.rank, **options)

    def global_loss(self, loss: Tensor) -> Tensor:
        """The mean of a loss over all ranks, detached: the figure to log."""
        total = self._dp_group.all_reduce(self._group.all_reduce(loss.detach().float()))
        return total / (self._group.size * self._dp_group.size)

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Inside, the model is its ordinary self and takes whole batches: for `generate`."""
        was_enabled = self._switch(False)
        try:
            yield
        finally:
            self._switch(was_enabled)

    def verify(self, batch: Mapping[str, Any], *, tolerance: float | None = None) -> dict[str, float]:
        """Compare the loss and gradients with the unsharded model's, on a batch that fits one device.

        Dropout is off during the comparison, and existing gradients are kept.

        Args:
            batch: The model's keyword arguments, whole.
            tolerance: The largest relative error: by default 1e-4, or 0.1 with 16-bit numbers.

        Returns:
            The relative errors: `"loss"`, and the worst parameter's as `"gradients"`.

        Raises:
            ValueError: They are too large; the message names the worst parameter.
        """
        whole, sharded = self._runs(batch)
        return compare_runs(self._model, whole, sharded, self._group, self._dp_group, tolerance)

    @abstractmethod
    def _install(self) -> None: ...

    @abstractmethod
    def _switch(self, enabled: bool) -> bool:
        """Switch context parallelism on or off, and say whether it was on."""

    @abstractmethod
    def _runs(self, batch: Mapping[str, Any]) -> tuple[Run, Run]:
        """Functions that run forward and backward, unsharded and sharded, and return the loss."""


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], *args: Any) -> None:
    """Make `module.forward(...)` call `wrapper(*args, forward, ...)`.

    A hook would be skipped, because PEFT calls `forward` directly. A closure would make a deep copy
    of the module run the original's weights, and could not be pickled.
    """
    forward = update_wrapper(partial(wrapper, *args, module.forward), module.forward)
    vars(forward)["ringattn"] = True
    module.forward = forward


def is_wrapped(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "ringattn", False)


def backward(loss: Tensor) -> Tensor:
    if loss.requires_grad:
        loss.backward()
    return loss.detach()


def probe_loss(output: Tensor) -> Tensor:
    """A stand-in for a loss, which depends on every element and on its place."""
    target = torch.arange(output.numel(), device=output.device).view(output.shape).sin()
    return (output.float() - target).square().mean()
