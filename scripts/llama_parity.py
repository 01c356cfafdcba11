"""Train one random Llama on real text twice, in one process and context-parallel, and compare.

python -m scripts.llama_parity                                       # on a GPU, which the ranks may share
python -m scripts.llama_parity --seq-len 256 --width 128 --steps 5   # small enough for a CPU

It prints both loss curves and each rank's peak memory, and fails if the curves part.
"""

import argparse
import sys
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import ringattn
from ringattn.testing import run_on_ranks

TEXT = "\n".join(topics.values()).encode()  # Python's language reference, one token a byte.


def train(args: argparse.Namespace, device: str, mesh=None) -> tuple[list[float], float]:
    """The loss at each step, and the peak GPU memory in MiB."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=args.width,
        intermediate_size=4 * args.width,
        num_hidden_layers=args.layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        max_position_embeddings=args.seq_len,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(device).train()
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


def on_rank(mesh, args: argparse.Namespace) -> tuple[list[float], float, str]:
    return *train(args, mesh.device_type, mesh), dist.get_backend()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--seq-len", type=int, default=16384)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tolerance", type=float, default=0.01, help="the largest relative gap at any step")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    expected, whole_peak = train(args, device)
    results = run_on_ranks(on_rank, args.ranks, args, timeout=300)
    losses, _, backend = results[0]
    hardware = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{hardware}, {backend}, bf16, checkpointing, {vars(args)}")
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
    main()
