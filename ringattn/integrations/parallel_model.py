"""What `parallelize` returns. Each library of models has a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial, update_wrapper
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, DistributedSampler

from ringattn.comm import Group, Mesh
from ringattn.integrations.options import check_options
from ringattn.integrations.replicas import Replicas
from ringattn.integrations.verify import compare_runs
from ringattn.memory.recipe import Memory, check_memory
from ringattn.sharders import EquipartitionSharder, Sharder

Run = Callable[[], Tensor]

_TRANSFORMERS_ONLY = "{} is for transformers models. A diffusers model takes and returns whole tensors."


class ContextParallelModel(ABC):
    """What `parallelize` returns: the operations that a training loop needs around the model.

    It is not a module, and only `parallelize` builds one. A diffusers model takes and returns whole
    tensors, so `shard_batch`, `count_labels` and `unshard` are for transformers models only.

    Example:
        from transformers import LlamaConfig, LlamaForCausalLM

        config = LlamaConfig(vocab_size=100, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        model = LlamaForCausalLM(config).to(device)
        cp: ringattn.ContextParallelModel = ringattn.parallelize(model, mesh)
        ids = torch.randint(100, (2, 37))
        batch = {"input_ids": ids, "labels": ids}
    """

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        dp_mesh: Mesh,
        options: dict[str, Any],
        sharder: Callable[..., Sharder] | None,
        link_speed: float | tuple[float, ...] | None,
        batches: Literal["shards", "whole", "own"],
        memory: Memory | str | None,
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
        check_memory(memory)
        EquipartitionSharder(mesh, 1, link_speed=link_speed)  # It checks the speed.
        if self._is_taken(model):
            raise ValueError(
                "The model is already context-parallel. Call parallelize once, and keep its result."
            )
        self._model, self._mesh, self._options, self._sharder = model, mesh, options, sharder
        self._link_speed, self._batches, self._memory = link_speed, batches, memory
        self._replicas = Replicas(model, self._group, self._dp_group)

    def shard_batch(
        self, batch: Mapping[str, Any], *, num_items_in_batch: int | Tensor | None = None
    ) -> dict[str, Any]:
        """Take this rank's shard of a whole batch.

        Every rank of `mesh` and `dp_mesh` must call it, and those of `mesh` with the same batch.
        Each tensor of shape `[batch, seq_len, ...]` is sharded.

        Args:
            batch: `input_ids` or `inputs_embeds`, and any of `labels`, `attention_mask`,
                `position_ids`, `cu_seq_lens_q` and `block_mask`. For a vision-language model, all that
                its processor gives; the model then shards its language model's inputs itself.
            num_items_in_batch: For gradient accumulation, the number of labels in the whole step, on
                all data-parallel ranks: see `count_labels`. By default, those in this batch.

        Returns:
            Keywords for `model(**shard)`, on the mesh's device. For a causal model `labels` and
            `shift_labels` are both shifted. `num_items_in_batch` is what this rank divides its summed
            token losses by.

        Raises:
            ValueError: The batch is malformed or holds a cache, or the ranks' batches differ.
            TypeError: The batch is not a mapping of tensors, or the model is a diffusers model.

        Example:
            model(**cp.shard_batch(batch)).loss.backward()
        """
        raise TypeError(_TRANSFORMERS_ONLY.format("shard_batch"))

    def count_labels(self, batches: Iterable[Mapping[str, Any]]) -> int:
        """Count the tokens that have a loss, for gradient accumulation. Every rank must call it.

        Args:
            batches: The whole batches of one optimizer step on this rank.

        Returns:
            The count on all data-parallel ranks together. With own batches, give the model that count over
            the number of ranks, as under DDP.

        Raises:
            TypeError: The model is a diffusers model.

        Example:
            batches = [batch, batch]
            labels = cp.count_labels(batches)
            for each in batches:
                model(**cp.shard_batch(each, num_items_in_batch=labels)).loss.backward()
        """
        raise TypeError(_TRANSFORMERS_ONLY.format("count_labels"))

    def unshard(self, tensor: Tensor, shard: Mapping[str, Any], dim: int = 1) -> Tensor:
        """Gather a per-token output of the model. Every rank of `mesh` must call it.

        It is differentiable: a loss computed from it alike on every rank gives one process's gradients.

        Args:
            tensor: This rank's output, such as logits or hidden states.
            shard: The result of `shard_batch` that the model was given.
            dim: The tensor's sequence dimension.

        Returns:
            The whole tensor in original order, on every rank.

        Raises:
            ValueError: `shard` did not come from `shard_batch`, or the tensor's length does not fit it.
            TypeError: The model is a diffusers model.

        Example:
            shard = cp.shard_batch(batch)
            assert cp.unshard(model(**shard).logits, shard).shape == (2, 37, 100)
        """
        raise TypeError(_TRANSFORMERS_ONLY.format("unshard"))

    def generate(self, input_ids: Tensor | None = None, **options: Any) -> Any:
        """transformers' `generate`, with the prompt and the KV cache sharded. Every rank of `mesh` calls it.

        Args:
            input_ids: The whole prompt, the same on every rank, padded on the left.
            options: The keywords of `generate`, with any cache that an earlier call returned; and
                `cache_dtype`, as `KVCache`'s `dtype`. Sampling takes the first rank's generator state.

        Returns:
            What `generate` returns, the same on every rank but for the cache, which is sharded.

        Raises:
            ValueError: An option such as `num_beams` does not work with a sharded cache, the cache is
                another model's or mesh's, or the ranks differ.
            TypeError: The model cannot generate.

        Example:
            assert cp.generate(ids.to(device), min_new_tokens=3, max_new_tokens=3).shape == (2, 40)
        """
        raise TypeError(_TRANSFORMERS_ONLY.format("generate"))

    def average_gradients(self, module: nn.Module | None = None) -> None:
        """Average over all ranks the gradients that backward has not. Every rank must call it.

        Backward averages those of the model that `parallelize` was given, so most programs never need it.

        Args:
            module: What holds trained parameters outside that model, such as a head of your own. Later
                backwards average its gradients too.

        Raises:
            ValueError: The gradients were clipped before `module`'s had been averaged.

        Example:
            head = torch.nn.Linear(100, 1, device=device)
            head(model(**cp.shard_batch(batch)).logits).mean().backward()
            cp.average_gradients(head)
        """
        self._replicas.average(self._model if module is None else module)

    def no_sync(self) -> AbstractContextManager[None]:
        """Put off the average of the gradients while they accumulate, as DDP's `no_sync` does.

        It only saves traffic, and has no effect on DDP, FSDP2 or DeepSpeed, which have their own.

        Returns:
            A context manager. The next backward outside it averages all that has accumulated.

        Example:
            with cp.no_sync():
                model(**cp.shard_batch(batch)).loss.backward()
            model(**cp.shard_batch(batch)).loss.backward()
        """
        return self._replicas.paused()

    def sampler(self, dataset: Dataset, **options: Any) -> DistributedSampler:
        """A sampler that gives the ranks of a context-parallel group the same samples.

        Args:
            dataset: A dataset with a length.
            options: Keywords of `DistributedSampler`, such as `shuffle` and `seed`.

        Returns:
            A `DistributedSampler` over `dp_mesh`.

        Example:
            data = [{"input_ids": sample, "labels": sample} for sample in ids]
            loader = torch.utils.data.DataLoader(data, batch_size=2, sampler=cp.sampler(data))
        """
        return DistributedSampler(dataset, self._dp_group.size, self._dp_group.rank, **options)

    def global_loss(self, loss: Tensor) -> Tensor:
        """The loss to log. Every rank of `mesh` and `dp_mesh` must call it.

        Args:
            loss: This rank's loss.

        Returns:
            The mean over all ranks, detached and in float32.

        Example:
            print(cp.global_loss(model(**cp.shard_batch(batch)).loss).item())
        """
        total = self._dp_group.all_reduce(self._group.all_reduce(loss.detach().float()))
        return total / (self._group.size * self._dp_group.size)

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Switch context parallelism off for a while.

        Returns:
            A context manager, inside which the model takes whole batches and runs on this rank alone.

        Example:
            with cp.disabled():
                print(model.generate(ids[:1, :5].to(device), max_new_tokens=3))
        """
        was_enabled = self._switch(False)
        try:
            with self._replicas.paused():
                yield
        finally:
            self._switch(was_enabled)

    def verify(self, batch: Mapping[str, Any], *, tolerance: float | None = None) -> dict[str, float]:
        """Compare the loss and gradients with the unsharded model's, on a batch that fits one device.

        Every rank must call it. Dropout is off during the comparison, and existing gradients are kept.
        The unsharded model runs each document of a packed batch alone.

        Args:
            batch: The model's keyword arguments, whole.
            tolerance: The largest relative error: by default 1e-4, or 0.01 with TF32, or 0.1 in 16 bits.
                On a GPU, a language model's default for gradients is at least 1.2e-7 times the size of its
                vocabulary, since the LM head's backward rounds differently on a shard.

        Returns:
            The relative errors: `"loss"`, and the worst parameter's as `"gradients"`.

        Raises:
            ValueError: They are too large, and the message names the worst parameter; or the unsharded
                model fails by itself.

        Example:
            assert cp.verify(batch)["gradients"] < 1e-4
        """
        whole, sharded = self._runs(batch)
        with self._replicas.paused():  # Data-parallel ranks may check different batches.
            return compare_runs(self._model, whole, sharded, self._group, self._dp_group, tolerance)

    def _on_our_link(self, build: Callable[..., Sharder]) -> Callable[..., Sharder]:
        return build if self._link_speed is None else partial(build, link_speed=self._link_speed)

    def _is_taken(self, model: nn.Module) -> bool:
        return any(map(is_wrapped, model.modules()))

    @abstractmethod
    def _install(self) -> None:
        """It may still refuse the model, once that has run."""

    def _uninstall(self) -> None:  # noqa: B027 (Only a subclass that refuses so late has anything to undo.)
        pass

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
    wrap_method(module, "forward", wrapper, *args)
    vars(module.forward)["ringattn"] = True


def wrap_method(module: nn.Module, name: str, wrapper: Callable[..., Any], *args: Any) -> None:
    """It keeps the method's signature. Annotations are not copied, since some cannot be pickled."""
    method = getattr(module, name)
    setattr(
        module,
        name,
        update_wrapper(
            partial(wrapper, *args, method), method, ("__name__", "__qualname__", "__module__", "__doc__")
        ),
    )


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
