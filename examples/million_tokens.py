"""Train Qwen3-8B on one sequence of a million tokens, on eight 80 GB GPUs with 80 GiB of host memory each.

torchrun --standalone --nproc-per-node 8 examples/million_tokens.py

Without GPUs it trains SmolLM2 on a few hundred tokens. `ringattn fit` says what other models need.
"""

import argparse
import logging
import os
import time
from functools import partial

import torch
import torch.distributed as dist
from finetune_fsdp import load_sharded
from packed_text import packed_rows
from transformers import AutoTokenizer

import ringattn


def show_progress(layers: torch.nn.ModuleList) -> None:
    """A step takes minutes, so say how far it is. Waiting for the GPU once a layer costs nothing here."""

    def report(name: str, number: int, *_: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.current_stream().synchronize()
        print(f"\r{name} {number} of {len(layers)}  ", end="", flush=True)

    def after_layer(number: int, _: object, __: object, output: torch.Tensor) -> None:
        if output.requires_grad:
            report("forward", number)
            output.register_hook(partial(report, "backward", len(layers) + 1 - number))

    for number, layer in enumerate(layers, 1):
        layer.register_forward_hook(partial(after_layer, number))


def main(argv: list[str] | None = None) -> list[float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    name, tokens = (
        ("Qwen/Qwen3-8B", 1 << 20) if device == "cuda" else ("HuggingFaceTB/SmolLM2-135M-Instruct", 512)
    )
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=name)
    parser.add_argument("--tokens", type=int, default=tokens)
    parser.add_argument("--steps", type=int, default=2)
    args = parser.parse_args(argv)

    mesh = ringattn.init_mesh(device)
    model = load_sharded(args.model, device)
    cp = ringattn.parallelize(model, mesh["cp"], dp_mesh=mesh["dp"], memory="auto")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    if dist.get_rank() == 0:
        show_progress(model.model.layers)

    # Python's own manual, over and over, as one document.
    text = torch.cat([row["input_ids"] for row in packed_rows(AutoTokenizer.from_pretrained(args.model), 64)])
    ids, losses = text.repeat(-(-args.tokens // len(text)))[None, : args.tokens], []
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        loss = model(**cp.shard_batch({"input_ids": ids, "labels": ids})).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(cp.global_loss(loss).item())
        if dist.get_rank() == 0:
            speed = args.tokens / (time.perf_counter() - start)
            print(f"\rstep {step}: loss {losses[-1]:.4f}, {speed:.0f} tokens/s")
    return losses


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    if dist.get_rank() == 0:  # ringattn logs the recipe that it has chosen.
        logging.basicConfig(format="%(message)s")
        logging.getLogger("ringattn.memory").setLevel(logging.INFO)
    main()
    dist.destroy_process_group()
