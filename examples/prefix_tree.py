"""Score several completions of one prompt in a single forward, which computes the prompt only once.

torchrun --standalone --nproc-per-node 2 examples/prefix_tree.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import ringattn

PROMPT = "Rome is the capital of Italy, and Madrid is the capital of Spain. The capital of France is"
COMPLETIONS = [" Paris.", " Lyon, of course.", " a small village by the sea."]


@torch.no_grad()
def main(argv: list[str] | None = None) -> tuple[list[float], list[float]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = ringattn.init_mesh(device)["cp"]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    cp = ringattn.parallelize(model, mesh)
    prompt, *completions = (
        torch.tensor(ids, device=device) for ids in tokenizer([PROMPT, *COMPLETIONS]).input_ids
    )

    # Each branch starts with the prompt's last token, so that it predicts all of its own completion.
    branches = [torch.cat([prompt[-1:], completion[:-1]]) for completion in completions]
    lengths = [len(prompt) - 1, *map(len, branches)]
    tree = ringattn.masks.prefix_tree(lengths, parents=[-1, *[0] * len(branches)])
    ids, targets = torch.cat([prompt[:-1], *branches])[None], torch.cat([prompt[1:], *completions])[None]
    shard = cp.shard_batch(
        {"input_ids": ids, "targets": targets, "position_ids": tree.position_ids, "block_mask": tree}
    )
    local_targets = shard.pop("targets")
    by_token = cp.unshard(log_probabilities(model(**shard).logits, local_targets), shard)
    together = [segment.sum().item() for segment in by_token[0].split(lengths)[1:]]

    apart = []
    with cp.disabled():
        for completion in completions:
            logits = model(torch.cat([prompt, completion[:-1]])[None], logits_to_keep=len(completion)).logits
            apart.append(log_probabilities(logits, completion[None]).sum().item())
    if dist.get_rank() == 0:
        for text, in_tree, alone in zip(COMPLETIONS, together, apart, strict=True):
            print(f"{in_tree:9.4f} in the tree, {alone:9.4f} alone:{text}")
    return together, apart


def log_probabilities(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(2).gather(2, targets[..., None]).squeeze(2)


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    main()
    dist.destroy_process_group()
