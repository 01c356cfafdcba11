"""The Hugging Face `Trainer`, for a model that went through `ringattn.parallelize`."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import Trainer

from ringattn.integrations.parallel_model import ContextParallelModel
from ringattn.integrations.transformers.model import TransformersModel

_AVERAGING = (DistributedDataParallel, FSDPModule, FullyShardedDataParallel)


class ContextParallelTrainer(Trainer):
    """The Hugging Face `Trainer`, for a model that went through `parallelize`.

    `per_device_train_batch_size` is the batch size of one context-parallel group. Evaluation is not
    sharded: each rank takes whole sequences of its own.

    Args:
        cp: What `parallelize` returned for the model.
        args, kwargs: The arguments of `Trainer`.

    Raises:
        TypeError: `cp` is not `parallelize`'s result for a transformers model.
        ValueError: `cp` belongs to another model, its meshes do not cover the Trainer's ranks, or
            `label_smoothing_factor` or `compute_loss_func` is set.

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

    def __init__(self, *args: Any, cp: ContextParallelModel, **kwargs: Any) -> None:
        if not isinstance(cp, TransformersModel):
            raise TypeError(f"cp must be what ringattn.parallelize returned for the model; got {cp!r}.")
        self.cp = cp
        super().__init__(*args, **kwargs)
        if self.model_init is not None or self.model is None or cp._inner not in self.model.modules():
            raise ValueError("cp belongs to another model. Pass the model that was given to parallelize.")
        if self.label_smoother is not None or self.compute_loss_func is not None:
            raise ValueError(
                "label_smoothing_factor and compute_loss_func would see one shard. Override compute_loss "
                "instead."
            )
        if cp._group.size * cp._dp_group.size != self.args.world_size:
            raise ValueError(
                f"mesh and dp_mesh cover {cp._group.size * cp._dp_group.size} ranks, but the Trainer "
                f"averages gradients over {self.args.world_size}. Pass the other ranks to parallelize as "
                "dp_mesh."
            )
        # Without this, the Trainer would divide the loss by the accumulation steps a second time.
        self.model_accepts_loss_kwargs = True

    def get_train_dataloader(self) -> DataLoader:
        loader = super().get_train_dataloader()
        if self.args.world_size == 1:
            return loader
        for source in (loader.batch_sampler, loader.dataset):
            if isinstance(source, BatchSamplerShard | IterableDatasetShard) and not source.split_batches:
                # accelerate gives each rank its own batch. Make it give one to each context-parallel group.
                source.num_processes, source.process_index = self.cp._dp_group.size, self.cp._dp_group.rank
                return loader
        raise ValueError(
            "This data loader cannot give a context-parallel group the same batch. Use "
            "accelerator_config={'dispatch_batches': False, 'split_batches': False} and a plain sampler."
        )

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.cp._group.size

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> tuple[list, int]:
        batches = list(islice(epoch_iterator, num_batches))
        return batches, self.cp.count_labels(batches)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not model.training:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        averages = self.is_deepspeed_enabled or any(isinstance(m, _AVERAGING) for m in model.modules())
        if self.args.world_size > 1 and not averages:
            raise RuntimeError(
                "Nothing averages the ranks' gradients: accelerate leaves out DDP for a model that was "
                "evaluated before it was trained. Use eval_on_start=True instead."
            )
        output = model(**self.cp.shard_batch(inputs, num_items_in_batch=num_items_in_batch))
        return (output.loss, output) if return_outputs else output.loss

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.cp.disabled():
            return super().prediction_step(*args, **kwargs)
