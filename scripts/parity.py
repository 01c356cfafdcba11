"""Train one random model on real text twice, in one process and context-parallel, and compare.

python -m scripts.parity                                       # on a GPU, which the ranks may share
python -m scripts.parity --seq-len 256 --width 128 --steps 5   # small enough for a CPU
python -m scripts.parity --hybrid --seq-len 4096               # Qwen3.5's gated delta layers, for Llama

It prints both loss curves and each rank's peak memory, and fails if the curves part.
"""

import argparse
import gc
import sys
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3_5TextConfig

import ringattn
from ringattn.testing import run_on_ranks

TEXT = "\n".join(topics.values()).encode()  # Python's language reference, one token a byte.
Train = Callable[..., tuple[list[float], float]]


def train(args: argparse.Namespace, device: str, mesh=None) -> tuple[list[float], float]:
    """The loss at each step, and the peak GPU memory in MiB."""
    torch.manual_seed(0)
    hybrid = {
        "layer_types": [("linear_attention", "full_attention")[i % 2] for i in range(args.layers)],
        "head_dim": args.width // 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    config = (partial(Qwen3_5TextConfig, **hybrid) if args.hybrid else LlamaConfig)(
        vocab_size=256,
        hidden_size=args.width,
        intermediate_size=4 * args.width,
        num_hidden_layers=args.layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        max_position_embeddings=args.seq_len,
        use_cache=False,
    )
    model = AutoModelForCausalLM.from_config(config).to(device).train()
    model.gradient_checkpointing_enable()
    cp = None if mesh is None else ringattn.parallelize(model, mesh)
    wrapped = model if cp is None else torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    text, losses = torch.tensor(list(TEXT)), []
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    for step in range(args.steps):
        ids = text.roll(-step * args.seq_len)[None, : args.seq_len].to(device)
        batch = {"input_ids": ids, "labels": ids}
        with torch.autocast(device, torch.bfloat16):
            loss = wrapped(**(batch if cp is None else cp.shard_batch(batch))).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append((loss if cp is None else cp.global_loss(loss)).item())
    return losses, torch.cuda.max_memory_allocated() / 2**20 if device == "cuda" else float("nan")


def parser(about: str, **defaults: int) -> argparse.ArgumentParser:
    cli = argparse.ArgumentParser(description=about, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in ({"ranks": 4} | defaults).items():
        cli.add_argument("--" + name.replace("_", "-"), type=int, default=default)
    cli.add_argument("--tolerance", type=float, default=0.01, help="the largest relative gap at any step")
    return cli


def on_rank(mesh, train: Train, args: argparse.Namespace) -> tuple[list[float], float, str]:
    return *train(args, mesh.device_type, mesh), dist.get_backend()


def compare(train: Train, args: argparse.Namespace) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    expected, whole_peak = train(args, device)
    gc.collect()
    torch.cuda.empty_cache()  # The ranks may share the GPU.
    results = run_on_ranks(on_rank, args.ranks, train, args, timeout=300)
    losses, _, backend = results[0]
    hardware = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{hardware}, {backend}, {vars(args)}")
    print(f"step  one process  CP = {args.ranks}")
    for step, (one, many) in enumerate(zip(expected, losses, strict=True), 1):
        print(f"{step:4}  {one:11.4f}  {many:.4f}")
    gap = (torch.tensor(losses) / torch.tensor(expected) - 1).abs().max().item()
    print(f"largest relative gap: {gap:.1e}")
    if device == "cuda":
        print(
            f"peak MiB: one process {whole_peak:.0f}; ranks",
            ", ".join(f"{peak:.0f}" for _, peak, _ in results),
        )
    if not gap <= args.tolerance:
        sys.exit(f"The curves differ by more than {args.tolerance}.")


if __name__ == "__main__":
    cli = parser(__doc__, seq_len=16384, width=512, layers=2, steps=20)
    cli.add_argument("--hybrid", action="store_true")
    compare(train, cli.parse_args())
