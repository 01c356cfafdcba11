"""Fine-tune SmolLM2 on many short texts and a few long ones, with TRL's stock SFTTrainer.

torchrun --standalone --nproc-per-node 2 examples/skewed_mix.py --output run

Every rank loads its own batch, and all share the work. One text may be longer than a rank's share of a step.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import ringattn


def skewed_mix() -> Dataset:
    """Python's language reference: each paragraph, and each whole chapter."""
    paragraphs = [text for chapter in topics.values() for text in chapter.split("\n\n") if text.strip()]
    return Dataset.from_dict({"text": [*paragraphs, *topics.values()]})


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1024, help="of a step, for each rank")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--output", required=True, help="a folder for the Trainer")
    args = parser.parse_args(argv)

    on_gpu = torch.cuda.is_available()
    config = SFTConfig(  # This starts the process group.
        args.output,
        max_steps=args.steps,
        logging_steps=1,
        save_strategy="no",
        bf16=on_gpu,
        use_cpu=not on_gpu,
    )
    budget = args.tokens * config.world_size
    config.max_length = budget * 3 // 4
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    ringattn.parallelize(model, ringattn.init_mesh(config.device.type)["cp"], own_batches=True)
    trainer = SFTTrainer(model, config, train_dataset=skewed_mix())

    # This part is optional. It fills each step to a budget of tokens, and not to a number of samples.
    data = trainer.train_dataset
    lengths = [min(len(ids), config.max_length) for ids in data["input_ids"]]
    sampler = ringattn.TokenBudgetSampler(lengths, budget, config.world_size, config.process_index)
    trainer.get_train_dataloader = lambda: DataLoader(
        data, batch_sampler=sampler, collate_fn=trainer.data_collator
    )

    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
