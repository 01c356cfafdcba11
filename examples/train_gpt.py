"""Train a small Llama-style language model with its sequence split over the ranks.

    torchrun --master-addr 127.0.0.1 --nproc-per-node 4 examples/train_gpt.py --compare

It runs on GPUs with NCCL, sharing them if there are too few, or on the CPU with gloo.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

import ringattn
from ringattn.testing.ranks import join_launched_world

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

VOCABULARY = 256  # Tokens are bytes.
SHARDERS = {
    "zigzag": ringattn.ZigzagSharder,
    "equipartition": ringattn.EquipartitionSharder,
    "balanced": ringattn.BalancedSharder,
}
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
CPU_DEFAULTS = {"dtype": "float32", "seq_len": 256, "batch": 2, "head_size": 16}
GPU_DEFAULTS = {"dtype": "bfloat16", "seq_len": 8192, "batch": 1, "head_size": 64}


def rope(x: Tensor, positions: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    angles = positions[:, None, :, None] * 10_000 ** -(torch.arange(half, device=x.device) / half)
    first, second = x.float().chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, heads: int, kv_heads: int, head_size: int) -> None:
        super().__init__()
        width = heads * head_size
        self.heads, self.head_size = (heads, kv_heads, kv_heads), head_size
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, sum(self.heads) * head_size, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 2 * 3 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        qkv = rearrange(self.qkv(self.attention_norm(x)), "b s (h d) -> b h s d", d=self.head_size)
        q, k, v = qkv.split(self.heads, 1)
        attended = attend(rope(q, positions), rope(k, positions), v)  # The only step that mixes tokens.
        x = x + self.out(rearrange(attended, "b h s d -> b s (h d)"))
        gate, up = self.up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class GPT(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        width = args.heads * args.head_size
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(
            Block(args.heads, args.kv_heads, args.head_size) for _ in range(args.layers)
        )
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, VOCABULARY, bias=False))

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, positions, attend)
        return self.head(x)


def train(
    args: argparse.Namespace, text: Tensor, sharder: ringattn.Sharder | None = None
) -> Iterator[tuple[int, float]]:
    """Each step and its loss: across the sharder's ranks, or in this process alone without ringattn."""
    torch.manual_seed(args.seed)  # Every rank draws the same weights and the same batches.
    model: nn.Module = GPT(args).to(text.device)
    starts = torch.randint(len(text) - args.seq_len, (args.steps, args.batch, 1))
    if sharder is None:
        ranks, positions = 1, torch.arange(args.seq_len, device=text.device)[None]
        attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    else:
        ranks, positions = dist.get_world_size(), sharder.position_ids
        attend = partial(
            ringattn.attention, sharder=sharder, is_causal=True, strategy=args.strategy, kernel=args.kernel
        )
        model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    for step, start in enumerate(starts, 1):
        batch = text[start + torch.arange(args.seq_len + 1)].long()
        tokens, targets = batch[:, :-1], batch[:, 1:]  # Shift first: a shard's neighbour is elsewhere.
        if sharder is not None:
            tokens, targets = sharder.shard(tokens, dim=1), sharder.shard(targets, dim=1)
        with torch.autocast(text.device.type, torch.bfloat16, enabled=args.dtype == "bfloat16"):
            logits = model(tokens, positions, attend)
        # Shards may be uneven, so each rank takes its share of the mean over all tokens.
        loss = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="sum")
        loss = loss / (args.batch * args.seq_len)
        (loss * ranks).backward()  # DDP averages the gradients, and the shares must add up.
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach()
        if sharder is not None:
            dist.all_reduce(loss)
        yield step, loss.item()


def matches_one_process(args: argparse.Namespace, text: Tensor, losses: list[float]) -> bool:
    expected = [loss for _, loss in train(args, text)]
    difference = (torch.tensor(losses).double() - torch.tensor(expected).double()).abs().max().item()
    tolerance = TOLERANCES[args.dtype] if args.tolerance is None else args.tolerance
    print(f"One process on scaled_dot_product_attention: loss {expected[0]:.4f} to {expected[-1]:.4f}.")
    verdict = "match" if difference <= tolerance else "DIFFER"
    print(f"The losses {verdict}: largest difference {difference:.1e}, tolerance {tolerance:.0e}.")
    return difference <= tolerance


def run(world: DeviceMesh, args: argparse.Namespace) -> bool:
    """Train, and say whether all went well."""
    log = partial(print, flush=True) if world.get_rank() == 0 else lambda _: None
    data = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    if len(data) <= args.seq_len:
        raise ValueError(f"The text has {len(data)} bytes; expected more than --seq-len {args.seq_len}.")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(world.device_type)

    if args.strategy == "hybrid":
        if world.size() % args.ulysses:
            raise ValueError(f"--ulysses {args.ulysses} does not divide the {world.size()} ranks.")
        shape = world.size() // args.ulysses, args.ulysses
        mesh = ringattn.init_mesh(world.device_type, shape)["ring", "ulysses"]
    else:
        mesh = ringattn.init_mesh(world.device_type)["cp"]
    sharder = SHARDERS[args.sharder](mesh, args.seq_len)
    log(
        f"{len(data):,} bytes of {args.text or 'the Python reference manual'}; {args.seq_len:,} tokens over "
        f"{world.size()} ranks on {world.device_type}; {args.dtype}, {args.sharder} sharder, "
        f"strategy {args.strategy}, kernel {args.kernel}."
    )

    losses, before = [], time.perf_counter()
    for step, loss in train(args, text, sharder):
        losses.append(loss)
        speed = args.batch * args.seq_len / (time.perf_counter() - before)
        log(f"step {step:>4}/{args.steps}  loss {loss:.4f}  {speed:>10,.0f} tokens/s")
        before = time.perf_counter()
    return not args.compare or world.get_rank() != 0 or matches_one_process(args, text, losses)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text}; expected at least 1")
    return int(text)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--text", type=Path, help="any text file (default: the reference manual that ships with Python)")
    add("--strategy", default="auto", choices=["auto", "ring", "allgather", "ulysses", "hybrid"])
    add("--ulysses", type=positive, help="for hybrid: the ranks in each Ulysses group (default: 2)")
    add("--sharder", default="zigzag", choices=SHARDERS)
    add("--kernel", default="auto", help="a kernel's name, such as cudnn")
    add("--dtype", choices=TOLERANCES, help="default: bfloat16 (autocast) on a GPU, float32 on the CPU")
    add("--steps", type=positive, default=20)
    add("--seq-len", type=positive, help="default: 8192 on a GPU, 256 on the CPU")
    add("--batch", type=positive, help="default: 1 on a GPU, 2 on the CPU")
    add("--layers", type=positive, default=2)
    add("--heads", type=positive, default=4)
    add("--kv-heads", type=positive, default=2)
    add("--head-size", type=positive, help="default: 64 on a GPU, 16 on the CPU")
    add("--lr", type=float, default=2e-3)
    add("--seed", type=int, default=0)
    add("--compare", action="store_true", help="train again in one process, and fail if the losses differ")
    add("--tolerance", type=float, help="for --compare (default: 1e-4 in float32, 2e-2 in bfloat16)")
    parser.set_defaults(**(GPU_DEFAULTS if torch.cuda.is_available() else CPU_DEFAULTS))
    args = parser.parse_args(arguments)
    if args.ulysses and args.strategy != "hybrid":
        parser.error("--ulysses needs --strategy hybrid")
    if args.tolerance is not None and not args.compare:
        parser.error("--tolerance needs --compare")
    if args.head_size % 2:
        parser.error("--head-size must be even, for the rotary embedding")
    args.ulysses = args.ulysses or 2
    return args


def main() -> None:
    args = parse()
    if not dist.is_torchelastic_launched():
        sys.exit(f"Launch it with torchrun: torchrun --nproc-per-node 4 {os.path.relpath(__file__)}")
    succeeded = run(join_launched_world(), args)
    dist.barrier()
    dist.destroy_process_group()
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
