"""Any Hugging Face `Trainer`, for a model that went through `ringattn.parallelize`.

The model takes whole batches, and accelerate takes each context-parallel group for one process. So a
trainer's own loss, metrics and generation run as they would under plain data parallelism.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import accelerate.utils
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, set_seed

from ringattn.integrations.accelerator import GroupAccelerator, Stream
from ringattn.integrations.parallel_model import ContextParallelModel
from ringattn.integrations.parallelize import parallelize
from ringattn.integrations.transformers.link import link_of
from ringattn.integrations.transformers.model import TransformersModel

_AVERAGING = (DistributedDataParallel, FSDPModule, FullyShardedDataParallel)
_REFUSED = {
    "neftune_noise_alpha": "its noise would be scaled to a shard's length",
    "use_vllm": "vLLM's client counts every rank as a data-parallel process",
    "use_transformers_continuous_batching": "it has a paged cache of its own",
}


class ContextParallelTrainer(Trainer):
    """The Hugging Face `Trainer`, for a model that went through `parallelize`.

    To make another trainer context-parallel, put this class before it, as in
    `class T(ContextParallelTrainer, trl.DPOTrainer)`. Its `ref_model` is parallelized too. From then on
    the model also takes whole batches. A "per device" batch size is that of one context-parallel group.

    Args:
        cp: What `parallelize` returned for the model.
        args, kwargs: The arguments of `Trainer`.

    Raises:
        TypeError: `cp` is not `parallelize`'s result for a transformers model.
        ValueError: `cp` belongs to another model, its meshes do not cover the Trainer's ranks, or a
            setting such as `use_vllm` cannot work with them.

    Example:
        from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

        from ringattn.integrations.trainer import ContextParallelTrainer

        config = LlamaConfig(vocab_size=100, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        model = LlamaForCausalLM(config)
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (8, 37))]
        training = TrainingArguments("run", max_steps=1, save_strategy="no", use_cpu=device == "cpu")
        cp = ringattn.parallelize(model, mesh)
        ContextParallelTrainer(model, training, train_dataset=data, cp=cp).train()
    """

    accelerator: Any

    def __init__(self, *args: Any, cp: ContextParallelModel, **kwargs: Any) -> None:
        if not isinstance(cp, TransformersModel):
            raise TypeError(f"cp must be what ringattn.parallelize returned for the model; got {cp!r}.")
        model = args[0] if args else kwargs.get("model")
        if not isinstance(model, nn.Module) or cp._inner not in model.modules() or kwargs.get("model_init"):
            raise ValueError("cp belongs to another model. Pass the model that was given to parallelize.")
        self.cp = cp
        super().__init__(*args, **kwargs)
        cp._wrap_outermost()
        self._share_seed()
        # With no loss of another trainer's, the step's labels all weigh the same, whatever the head.
        bases = type(self).__mro__
        others = bases[bases.index(ContextParallelTrainer) + 1 : bases.index(Trainer)]
        self._uses_models_loss = (
            cp._head in ("causal", "token")
            and not (self.label_smoother or self.compute_loss_func)
            and not any("compute_loss" in vars(base) for base in others)
        )
        self.model_accepts_loss_kwargs |= self._uses_models_loss

    def __setattr__(self, name: str, value: Any) -> None:
        """TRL's trainers may build their reference model, and run it, before their `__init__` returns."""
        if name == "ref_model" and isinstance(value, nn.Module):
            link, cp = next(filter(None, map(link_of, value.modules())), None), self.cp
            if link is None or link.is_copy:
                parallelize(value, cp._mesh, sharder=cp._sharder, whole_batches=True, **cp._options)
            else:
                link.whole_batches = True
        super().__setattr__(name, value)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        args: Any = self.args
        for name, reason in _REFUSED.items():
            if getattr(args, name, None):
                raise ValueError(f"{name} does not work with context parallelism: {reason}.")
        GroupAccelerator.convert(self.accelerator, self.cp._group, self.cp._dp_group)
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=args.eval_use_gather_object
        )
        if getattr(args, "steps_per_generation", None):  # GRPO's and RLOO's configs counted every rank.
            _count_rollouts_by_group(args, self.cp._dp_group.size)
        self.cp._inner._ringattn.whole_batches = True

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.cp._group.size

    def floating_point_ops(self, inputs: Any) -> Any:
        return super().floating_point_ops(inputs) / self.cp._group.size  # The Trainer sums over all ranks.

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        # A subclass that asks for the outputs may read the logits.
        with self.cp._asking(
            wants_logits=self.cp._step.wants_logits or (return_outputs and self._has_own_loss())
        ):
            if not self._counts_labels() or num_items_in_batch is None:
                return super().compute_loss(
                    model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
                )
            # The Trainer would multiply the loss by the number of groups, and an auxiliary loss with it.
            output = model(**inputs, num_items_in_batch=num_items_in_batch / self.cp._dp_group.size)
        return (output.loss, output) if return_outputs else output.loss

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        averages = self.is_deepspeed_enabled or any(isinstance(m, _AVERAGING) for m in model.modules())
        if self.args.world_size > 1 and not averages:
            raise RuntimeError(
                "Nothing averages the ranks' gradients: the Trainer has not applied DDP or FSDP."
            )
        with self._in_groups():
            return super().training_step(model, *args, **kwargs)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        with self._in_groups(wants_logits=self._has_own_loss() or not prediction_loss_only):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def _get_num_items_in_batch(self, batch_samples: list, device: torch.device) -> Any:
        if self._counts_labels() and batch_samples and "labels" in batch_samples[0]:
            return self.cp.count_labels(batch_samples)
        return super()._get_num_items_in_batch(batch_samples, device)

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        is_in_files = self.cp._dp_group.size > 1 and hasattr(dataset, "n_shards")
        return super()._get_dataloader(Stream(dataset) if is_in_files else dataset, *args, **kwargs)

    def _has_own_loss(self) -> bool:
        return type(self).compute_loss is not ContextParallelTrainer.compute_loss

    def _counts_labels(self) -> bool:
        """A subclass may unset the flag, to have the Trainer divide by the accumulation steps instead."""
        return self._uses_models_loss and self.model_accepts_loss_kwargs

    @contextmanager
    def _in_groups(self, wants_logits: bool = False) -> Iterator[None]:
        """GRPO and RLOO also call accelerate's plain functions, which gather from every rank."""
        with ExitStack() as stack:
            stack.enter_context(self.cp._asking(wants_logits=wants_logits, in_lockstep=True))
            for module in {sys.modules[base.__module__] for base in type(self).__mro__}:
                for name in ("gather", "gather_object"):
                    if vars(module).get(name) is getattr(accelerate.utils, name):
                        stack.enter_context(patch.object(module, name, getattr(self.accelerator, name)))
            yield

    def _share_seed(self) -> None:
        """GRPO and RLOO seed each rank apart, and then shuffle batches that a group must share."""
        group = self.cp._group
        if group.size > 1:
            seed = torch.tensor(torch.initial_seed() % 2**32, device=group.control_device(self.args.device))
            if len(group.all_gather(seed).unique()) > 1:
                set_seed(self.args.seed + self.cp._dp_group.rank)  # As if each group were one process.


def _count_rollouts_by_group(args: Any, groups: int) -> None:
    size = args.per_device_train_batch_size * groups * args.steps_per_generation
    sizes = {"generation batch": (size, args.num_generations)}
    if args.eval_strategy != "no":
        generations = getattr(args, "num_generations_eval", None) or args.num_generations
        sizes["evaluation batch"] = args.per_device_eval_batch_size * groups, generations
    for name, (completions, generations) in sizes.items():
        if completions % generations:
            raise ValueError(
                f"With each context-parallel group counted once, the {name} has {completions} completions, "
                f"which is no multiple of the {generations} for one prompt. Raise the batch size."
            )
    args.generation_batch_size = size
