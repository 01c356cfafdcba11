"""Slow imports, made once in the server that ranks fork from instead of once in every rank."""

import gc
from importlib import import_module
from importlib.util import find_spec

MODULES = (
    "torch._inductor.compile_fx",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
    "diffusers.models.transformers",
    "deepspeed",
    "peft",
    "trl.trainer.grpo_trainer",
    "trl.trainer.sft_trainer",
    "megatron.core.models.gpt",
    "torchtitan.models.common.attention",
)

for name in MODULES:
    if find_spec(name.partition(".")[0]):
        import_module(name)
gc.freeze()  # Or each rank's collections would walk, and so copy, all of it.
