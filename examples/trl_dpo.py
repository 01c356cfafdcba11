"""DPO on SmolLM2 through TRL, on a (dp, cp) mesh. It teaches the model to go on with the right text.

torchrun --standalone --nproc-per-node 2 examples/trl_dpo.py --cp 2 --output run
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

import ringattn
from ringattn.integrations.trainer import ContextParallelTrainer


class ContextParallelDPO(ContextParallelTrainer, DPOTrainer):
    pass


def preferences(words: int) -> Dataset:
    """The start of a chapter of Python's reference, its next words, and those of another chapter."""
    chapters = [chapter for text in topics.values() if len(chapter := text.split()) >= words + 20]
    endings = [" " + " ".join(chapter[words : words + 20]) for chapter in chapters]
    prompts = [" ".join(chapter[:words]) for chapter in chapters]
    return Dataset.from_dict({"prompt": prompts, "chosen": endings, "rejected": endings[1:] + endings[:1]})


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cp", type=int, default=2, help="ranks that share a sequence")
    parser.add_argument("--words", type=int, default=500, help="of each prompt")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--output", required=True, help="a folder for the Trainer")
    args = parser.parse_args(argv)

    on_gpu = torch.cuda.is_available()
    config = DPOConfig(  # This starts the process group.
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        max_length=None,
        learning_rate=1e-5,
        logging_steps=1,
        save_strategy="no",
        bf16=on_gpu,
        use_cpu=not on_gpu,
    )
    mesh = ringattn.init_mesh(config.device.type, args.cp)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    cp = ringattn.parallelize(model, mesh["cp"], dp_mesh=mesh["dp"])
    trainer = ContextParallelDPO(model, args=config, train_dataset=preferences(args.words), cp=cp)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
