"""Fine-tune SmolLM2 on packed text with FSDP2 on a (dp, cp) mesh, saving and resuming.

torchrun --standalone --nproc-per-node 4 examples/finetune_fsdp.py --cp 2 --steps 10 --checkpoint run
torchrun --standalone --nproc-per-node 4 examples/finetune_fsdp.py --cp 2 --steps 20 --checkpoint run
"""

import argparse
import itertools
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from packed_text import packed_rows
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import ringattn


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cp", type=int, default=2, help="ranks that share a sequence")
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=10, help="the step to stop after")
    parser.add_argument("--accumulate", type=int, default=2, help="batches a step")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and save to")
    args = parser.parse_args(argv)

    device, world = "cuda" if torch.cuda.is_available() else "cpu", dist.get_world_size()
    mesh = init_device_mesh(device, (world // args.cp, args.cp), mesh_dim_names=("dp", "cp"))
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    model.gradient_checkpointing_enable()
    cp = ringattn.parallelize(model, mesh["cp"], dp_mesh=mesh["dp"])

    everyone = init_device_mesh(device, (world,))
    precision = MixedPrecisionPolicy(torch.bfloat16 if device == "cuda" else None, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=everyone, mp_policy=precision)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    def training_state(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    done = 0
    if args.checkpoint and (args.checkpoint / ".metadata").exists():
        state = training_state(0)
        dcp.load(state, checkpoint_id=args.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        done = state["step"]

    rows = packed_rows(AutoTokenizer.from_pretrained(args.model), args.seq_len)
    sampler = cp.sampler(rows)

    def epochs():
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield from DataLoader(rows, sampler=sampler)

    stream, losses = itertools.islice(epochs(), done * args.accumulate, None), []
    for step in range(done + 1, args.steps + 1):
        batches = list(itertools.islice(stream, args.accumulate))
        labels, total = cp.count_labels(batches), 0.0
        for batch in batches:
            loss = model(**cp.shard_batch(batch, num_items_in_batch=labels)).loss
            loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(cp.global_loss(total).item())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {losses[-1]:.4f}")
    if args.checkpoint and losses:
        dcp.save(training_state(args.steps), checkpoint_id=args.checkpoint)
    return losses


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    main()
    dist.destroy_process_group()
