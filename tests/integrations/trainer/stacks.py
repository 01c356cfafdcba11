"""The Trainer on each stack that shards or averages weights, on the CPU as on a GPU."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.integrations import zoo
from tests.project.test_examples import _as_torchrun

accelerate, transformers = pytest.importorskip("accelerate"), zoo.transformers
AcceleratorState, DistributedType = accelerate.state.AcceleratorState, accelerate.DistributedType


def _zero(stage):
    optimization = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    optimization |= dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 10_000)
    sizes = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
    automatic = dict.fromkeys([*sizes, "gradient_clipping"], "auto")
    precisions = {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    return {"deepspeed": {"zero_optimization": optimization, **precisions, **automatic}}


def _fsdp(**config):
    return {"fsdp": True, "fsdp_config": {"version": 2, **config}}


def settings_of(stack):
    """New ones each time, since `TrainingArguments` changes the dictionaries that it is given."""
    return {
        "ddp": {},
        "fsdp": _fsdp(),
        "fsdp-sharded": _fsdp(state_dict_type="SHARDED_STATE_DICT"),
        "fsdp-meta": _fsdp(cpu_ram_efficient_loading=True),
        "hsdp": _fsdp(),
        "zero2": _zero(2),
        "zero3": _zero(3),
        "tp": {},
    }[stack]


def needs(stack):
    if stack.startswith("zero"):
        pytest.importorskip("deepspeed")
    if stack == "tp":
        pytest.importorskip("transformers", "5.27")


def load(stack, folder, kind=transformers.AutoModelForCausalLM):
    """Call it after `TrainingArguments`, which tells `from_pretrained` about FSDP and ZeRO-3."""
    if stack == "tp":
        from transformers.distributed import DistributedConfig

        config = DistributedConfig(tp_size=2, fsdp_size=dist.get_world_size() // 2)
        return kind.from_pretrained(folder, distributed_config=config)
    return kind.from_pretrained(folder)


@contextmanager
def launched(mesh, stack="ddp"):
    """As under torchrun, and leaving nothing behind for the ranks' later tests."""
    with _as_torchrun(mesh), ExitStack() as undo:
        undo.callback(transformers.integrations.deepspeed.unset_hf_deepspeed_config)
        undo.callback(AcceleratorState._reset_state, reset_partial_state=True)
        if mesh.device_type == "cpu" and stack != "ddp":
            undo.enter_context(mock.patch.object(AcceleratorState, "__init__", _init_as_on_a_gpu))
            undo.enter_context(mock.patch.object(accelerate.ParallelismConfig, "_validate_accelerator"))
            if stack.startswith("zero"):
                import deepspeed

                with mock.patch("deepspeed.comm.torch.build_shm_op", lambda: None):  # It would compile C++.
                    deepspeed.init_distributed("gloo", dist_init_required=False)
                cpu = deepspeed.get_accelerator()  # DeepSpeed refuses fp16 on a CPU that only emulates it.
                undo.enter_context(mock.patch.object(cpu, "is_fp16_supported", lambda: True))
        if stack == "fsdp-meta":  # As `accelerate launch` sets them.
            variables = {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
            undo.enter_context(accelerate.utils.patch_environment(**variables))
            if mesh.device_type == "cuda":  # The ranks may share a GPU, and so a local rank.
                is_first = mock.patch("transformers.modeling_utils.is_local_dist_rank_0", _is_first_rank)
                undo.enter_context(is_first)
        yield


def _is_first_rank():
    return dist.get_rank() == 0


_init = AcceleratorState.__init__


def _init_as_on_a_gpu(state, *args, **kwargs):
    """accelerate applies FSDP and DeepSpeed only on accelerators, although both run on gloo."""
    _init(state, *args, **kwargs)
    if plugin := kwargs.get("fsdp_plugin"):
        state.fsdp_plugin, state.distributed_type = plugin, DistributedType.FSDP
        if state._mixed_precision != "no":
            plugin.set_mixed_precision(state._mixed_precision)
    elif plugin := kwargs.get("deepspeed_plugin"):
        state.deepspeed_plugins, state.distributed_type = plugin, DistributedType.DEEPSPEED
        plugin.select(_from_accelerator_state=True)
    accelerate.PartialState._shared_state["distributed_type"] = state.distributed_type


def scale_loss_as_on_a_gpu(trainer):
    """accelerate gives fp16 a `GradScaler` only on a GPU. DeepSpeed has its own loss scaling."""
    if trainer.args.fp16 and trainer.args.use_cpu and not trainer.is_deepspeed_enabled:
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        trainer.accelerator.native_amp = True


def save_model(folder):
    """Small, since checkpoints of it are kept in the repository."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    zoo.build("llama", "cpu", **sizes, **heads).save_pretrained(folder)


def samples():
    """Twelve, each known by its first token, with different numbers of labels."""
    ids = (torch.arange(12)[:, None] + torch.arange(13) ** 2 * (torch.arange(12)[:, None] % 5 + 1)) % 29 + 3
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(13) < i % 7, -100)}
        for i, row in enumerate(ids)
    ]


def arguments(stack, folder, groups, device_type, **changes):
    """An epoch is three steps, and each ends with an evaluation and a checkpoint."""
    settings = {
        "per_device_train_batch_size": 2 // groups,
        "per_device_eval_batch_size": 2 // groups,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "optim": "adamw_torch",
        "learning_rate": 0.03,
        "max_grad_norm": 0.3,
        "logging_steps": 1,
        "save_steps": 1,
        "use_cpu": device_type == "cpu",
        "disable_tqdm": True,
    }
    return transformers.TrainingArguments(folder, **settings | settings_of(stack) | changes)
