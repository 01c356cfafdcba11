"""Fine-tune SmolLM2 on packed text through the Hugging Face Trainer, on a (dp, cp) mesh.

torchrun --standalone --nproc-per-node 4 examples/finetune_trainer.py --cp 2 --steps 10 --output run
torchrun --standalone --nproc-per-node 4 examples/finetune_trainer.py --cp 2 --steps 20 --output run
"""

import argparse

import torch
import torch.distributed as dist
from accelerate import ParallelismConfig
from packed_text import packed_rows
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, default_data_collator
from transformers.trainer_utils import get_last_checkpoint

from ringattn.integrations.trainer import ContextParallelTrainer


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cp", type=int, default=2, help="ranks that share a sequence")
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=10, help="the step to stop after")
    parser.add_argument("--accumulate", type=int, default=2, help="batches a step")
    parser.add_argument("--output", required=True, help="a folder to resume from and save to")
    args = parser.parse_args(argv)

    on_gpu = torch.cuda.is_available()
    training = TrainingArguments(  # This starts the process group.
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=args.accumulate,
        gradient_checkpointing=True,
        lr_scheduler_type="constant",
        logging_steps=1,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        ddp_find_unused_parameters=False,
        parallelism_config=ParallelismConfig(cp_size=args.cp),
    )
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    trainer = ContextParallelTrainer(
        model,
        training,
        train_dataset=packed_rows(AutoTokenizer.from_pretrained(args.model), args.seq_len),
        data_collator=default_data_collator,
    )
    dist.barrier()  # The first rank has made the folder.
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output))
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
