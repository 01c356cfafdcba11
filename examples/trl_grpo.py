"""GRPO on SmolLM2 through TRL, with sharded rollouts. It rewards a summary for using the text's own words.

torchrun --standalone --nproc-per-node 2 examples/trl_grpo.py --cp 2 --output run
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

import ringattn
from ringattn.integrations.trainer import ContextParallelTrainer


class ContextParallelGRPO(ContextParallelTrainer, GRPOTrainer):
    pass


def words_from_the_text(prompts: list[str], completions: list[str], **_) -> list[float]:
    return [float(len(set(p.split()) & set(c.split()))) for p, c in zip(prompts, completions, strict=True)]


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cp", type=int, default=2, help="ranks that share a sequence")
    parser.add_argument("--words", type=int, default=300, help="of each prompt")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--output", required=True, help="a folder for the Trainer")
    args = parser.parse_args(argv)

    on_gpu = torch.cuda.is_available()
    config = GRPOConfig(  # This starts the process group.
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=16,
        learning_rate=1e-5,
        logging_steps=1,
        save_strategy="no",
        bf16=on_gpu,
        use_cpu=not on_gpu,
    )
    mesh = ringattn.init_mesh(config.device.type, args.cp)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    prompts = [" ".join(text.split()[: args.words]) + "\n\nIn short:" for text in topics.values()]
    trainer = ContextParallelGRPO(
        model,
        reward_funcs=words_from_the_text,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        cp=ringattn.parallelize(model, mesh["cp"], dp_mesh=mesh["dp"]),
    )
    trainer.train()
    return [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
