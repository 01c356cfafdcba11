"""Any Hugging Face `Trainer`, with context parallelism.

The model takes whole batches, and a trainer's loaders, loss and metrics count each group of ranks that
share a batch once. So they run as they would under plain data parallelism over the groups.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import accelerate.utils
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel, Trainer, set_seed

from ringattn.comm.mesh import init_mesh
from ringattn.integrations.parallel_model import ContextParallelModel
from ringattn.integrations.parallelize import parallelize
from ringattn.integrations.trainer.accelerator import CountingGroups, GroupAccelerator, Stream
from ringattn.integrations.trainer.layout import (
    group_of_each_rank,
    requested_config,
    without_context_parallelism,
)
from ringattn.integrations.transformers.install import gather_whole_layers, hook_outermost
from ringattn.integrations.transformers.known_models import has_stock_loss, is_stock
from ringattn.integrations.transformers.model import TransformersModel
from ringattn.integrations.transformers.parallelism import hooked_model, parallelism_of, settings_of

_REFUSED = {
    "neftune_noise_alpha": "its noise would be scaled to a shard's length",
    "use_vllm": (
        "vLLM's client counts every rank as a data-parallel process. Use the stock trainer with "
        'own_batches=True and vllm_mode="server"'
    ),
    "use_transformers_continuous_batching": "it has a paged cache of its own",
}


class ContextParallelTrainer(Trainer):
    """The Hugging Face `Trainer` with context parallelism, under DDP, FSDP2, DeepSpeed or tensor parallelism.

    To make another trainer context-parallel, put this class before it, as in
    `class T(ContextParallelTrainer, trl.DPOTrainer)`. Its `ref_model` is parallelized too. From then on
    the model also takes whole batches. A "per device" batch size is that of one context-parallel group.

    Args:
        cp: What `parallelize` returned for the model. Without it, the trainer parallelizes the model over
            the `cp_size` of the `ParallelismConfig` in its arguments, or of `accelerate launch`.
        args, kwargs: The arguments of `Trainer`.

    Raises:
        TypeError: `cp` is not `parallelize`'s result for a transformers model.
        ValueError: There is neither `cp` nor a `ParallelismConfig`; `cp` belongs to another model; the
            meshes do not cover the Trainer's ranks; or a setting such as `use_vllm` cannot work with them.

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
    model: Any
    cp: TransformersModel

    def __init__(self, *args: Any, cp: ContextParallelModel | None = None, **kwargs: Any) -> None:
        if kwargs.get("model_init"):
            raise ValueError("model_init does not work with context parallelism. Pass the model itself.")
        if cp is not None:
            if not isinstance(cp, TransformersModel):
                raise TypeError(f"cp must be what ringattn.parallelize returned for the model; got {cp!r}.")
            model = args[0] if args else kwargs.get("model")
            if not isinstance(model, nn.Module) or _context_parallel_model_in(model) is not cp:
                raise ValueError("cp belongs to another model. Pass the model that was given to parallelize.")
            self.cp = cp
        super().__init__(*args, **kwargs)
        model = hooked_model(self.model)
        hook_outermost(model)
        self._share_seed()
        self._tp_size = 1  # TRL divides its gathered counts of tokens by this, but they hold no copies.
        # With no loss of another trainer's, the step's labels all weigh the same, whatever the head.
        bases = type(self).__mro__
        others = bases[bases.index(ContextParallelTrainer) + 1 : bases.index(Trainer)]
        self._uses_models_loss = (
            settings_of(model)["head"] in ("causal", "token")
            and is_stock(model)
            and has_stock_loss(model)
            and not (self.label_smoother or self.compute_loss_func)
            and not any("compute_loss" in vars(base) for base in others)
        )
        self.model_accepts_loss_kwargs |= self._uses_models_loss

    def __setattr__(self, name: str, value: Any) -> None:
        """TRL's trainers may build their reference model, and run it, before their `__init__` returns."""
        if name == "ref_model" and hasattr(self, "cp"):
            self._parallelize_reference(value)
        super().__setattr__(name, value)

    def create_accelerator_and_postprocess(self) -> None:
        args: Any = self.args
        config, tp_size = requested_config(args), getattr(self.model, "tp_size", None) or 1
        for name, reason in _REFUSED.items():
            if getattr(args, name, None):
                raise ValueError(f"{name} does not work with context parallelism: {reason}.")
        if config is not None and config.sp_size > 1:
            raise ValueError("sp_size is DeepSpeed's own way to shard the sequence. Use cp_size alone.")
        with without_context_parallelism(args, tp_size):
            super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version != 2:
            raise ValueError("Context parallelism needs FSDP2. Set the version in fsdp_config to 2.")
        if self.get_tp_size() != tp_size:
            raise ValueError(
                "For tensor parallelism, load the model with a tp_size in its distributed_config."
            )
        layout = getattr(getattr(self.model, "config", None), "distributed_config", None)
        if layout is not None and self.accelerator.mixed_precision == "fp16":
            raise ValueError(
                "fp16 does not work with a distributed_config: transformers clips gradients that lie on "
                "several meshes while they still hold the loss's scale. Use bf16."
            )

        if (hooked := hooked_model(self.model)) and settings_of(hooked)["batches"] == "own":
            raise ValueError(
                "This model takes own batches, so it needs no ContextParallelTrainer. Use the stock one."
            )
        self.cp = self._context_parallel_model(config, tp_size)
        parallelism = self.cp.parallelism
        parallelism.whole_batches = True
        self._memory = parallelism.memory or "auto"
        gather_whole_layers(hooked_model(self.model))
        self._parallelize_reference(getattr(self, "ref_model", None))
        groups = group_of_each_rank(parallelism.group, parallelism.dp_group, tp_size)
        self.accelerator = GroupAccelerator(self.accelerator, groups)
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=args.eval_use_gather_object
        )
        if getattr(args, "steps_per_generation", None):  # GRPO's and RLOO's configs counted every rank.
            _count_rollouts_by_group(args, self.accelerator.num_groups)

    def get_tp_size(self) -> int:
        return 1 if isinstance(self.accelerator, CountingGroups) else super().get_tp_size()

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.cp.parallelism.group.size

    def floating_point_ops(self, inputs: Any) -> Any:
        return super().floating_point_ops(inputs) / self.accelerator.group_size  # All ranks' are summed.

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        # A subclass that asks for the outputs may read the logits.
        wants_logits = self.cp.parallelism.wants_logits or (return_outputs and self._has_own_loss())
        with self._counting_groups(), self.cp.parallelism.asking(wants_logits=wants_logits):
            if not self._counts_labels() or num_items_in_batch is None:
                return super().compute_loss(
                    model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
                )
            # The Trainer would multiply the loss by the number of groups, and an auxiliary loss with it.
            output = model(**inputs, num_items_in_batch=num_items_in_batch / self.accelerator.num_groups)
        return (output.loss, output) if return_outputs else output.loss

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        # ringattn averages what no wrapper does, such as a LoRA on a tensor-parallel model.
        averaging = nullcontext() if self.accelerator.sync_gradients else self.cp.no_sync()
        asking = self.cp.parallelism.asking(wants_logits=False, in_lockstep=True, memory=self._memory)
        with self._counting_groups(), averaging, asking:
            return super().training_step(model, *args, **kwargs)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None, **kwargs: Any
    ) -> Any:
        if ignore_keys is None:
            ignore_keys = getattr(self.model.config, "keys_to_ignore_at_inference", [])
        ignore_keys = [*ignore_keys, "token_losses"]  # They are no predictions.
        wants_logits = self._has_own_loss() or not prediction_loss_only
        with (
            self._counting_groups(),
            self.cp.parallelism.asking(wants_logits=wants_logits, in_lockstep=True, memory=self._memory),
        ):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys, **kwargs)

    def _get_num_items_in_batch(self, batch_samples: list, device: torch.device) -> Any:
        if self._counts_labels() and batch_samples and "labels" in batch_samples[0]:
            return self.cp.count_labels(batch_samples)
        with self._counting_groups():
            return super()._get_num_items_in_batch(batch_samples, device)

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        is_in_files = self.accelerator.num_groups > 1 and hasattr(dataset, "n_shards")
        return super()._get_dataloader(Stream(dataset) if is_in_files else dataset, *args, **kwargs)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        with self._counting_groups():
            sampler: Any = super()._get_train_sampler(*args, **kwargs)
        if hasattr(sampler, "dp_size"):  # "batch_rebalance" deals the batches itself, and counted processes.
            return type(sampler)(
                sampler.lengths,
                sampler.effective_batch_size // self.accelerator.group_size,
                dp_size=self.accelerator.num_groups,
                grad_accum=sampler.grad_accum,
                rank=self.accelerator.group_index,
                drop_last=sampler.drop_last,
            )
        return sampler

    def _load_best_model(self) -> None:
        """transformers cannot load into a model that it has sharded, so load a second one and copy that."""
        model: Any = self.model
        if not (isinstance(model, PreTrainedModel) and (model.tp_size or 1) > 1):
            return super()._load_best_model()
        kind: Any = next(kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule))
        layout, folder = model.config.distributed_config, self.state.best_model_checkpoint
        self.accelerator.wait_for_everyone()
        model.load_state_dict(kind.from_pretrained(folder, distributed_config=layout).state_dict())

    def _context_parallel_model(self, config: Any, tp_size: int) -> TransformersModel:
        """The one that was passed, or that an earlier trainer left in the model, or else a new one."""
        model: Any = self.model
        if not hasattr(self, "cp") and config is None:
            raise ValueError(
                "ContextParallelTrainer needs parallelism_config=ParallelismConfig(cp_size=...) in its "
                "arguments, or cp=ringattn.parallelize(model, mesh)."
            )
        if earlier := _context_parallel_model_in(model):
            if config is not None and config.cp_size not in (1, earlier.parallelism.group.size):
                raise ValueError(
                    f"cp_size is {config.cp_size}, but the model is context-parallel over "
                    f"{earlier.parallelism.group.size} ranks already."
                )
            return earlier
        mesh = dp_mesh = None
        if self.args.world_size > 1:
            grid = init_mesh(self.args.device.type, config.cp_size, tp_size=tp_size)
            mesh, dp_mesh = grid["cp"], grid["dp"]
        cp = parallelize(model, mesh, dp_mesh=dp_mesh, whole_batches=True)
        assert isinstance(cp, TransformersModel)
        return cp

    def _parallelize_reference(self, model: Any) -> None:
        if not isinstance(model, nn.Module):
            return
        if own := _context_parallel_model_in(model):
            own.parallelism.whole_batches = True
            hook_outermost(hooked_model(model))  # TRL replaces its `forward`, and then assigns it again.
        else:
            ours = self.cp.parallelism
            options: dict[str, Any] = ours.options | {"sharder": ours.sharder, "link_speed": ours.link_speed}
            parallelize(model, ours.mesh, whole_batches=True, **options)

    def _has_own_loss(self) -> bool:
        return type(self).compute_loss is not ContextParallelTrainer.compute_loss

    def _counts_labels(self) -> bool:
        """A subclass may unset the flag, to have the Trainer divide by the accumulation steps instead."""
        return self._uses_models_loss and self.model_accepts_loss_kwargs

    @contextmanager
    def _counting_groups(self) -> Iterator[None]:
        """For a trainer's own arithmetic, which takes every process to have its own batch."""
        with ExitStack() as stack:
            stack.enter_context(_replaced(self, "accelerator", CountingGroups(self.accelerator)))
            # GRPO and RLOO also call accelerate's plain functions, which gather from every rank.
            for module in {sys.modules[base.__module__] for base in type(self).__mro__}:
                for name in ("gather", "gather_object"):
                    if vars(module).get(name) is getattr(accelerate.utils, name):
                        stack.enter_context(_replaced(module, name, getattr(self.accelerator, name)))
            yield

    def _share_seed(self) -> None:
        """GRPO and RLOO seed each rank apart, and then shuffle batches that a group must share."""
        seeds = accelerate.utils.gather_object([(self.accelerator.group_index, torch.initial_seed())])
        if len(set(seeds)) > self.accelerator.num_groups:
            set_seed(self.args.seed + self.accelerator.group_index)  # As if each group were one process.


def _context_parallel_model_in(module: nn.Module) -> TransformersModel | None:
    parallelism = parallelism_of(hooked_model(module))
    return parallelism.cp if parallelism else None


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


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
