"""Fine-tune SmolLM2 on packed text with FSDP2 on a (dp, cp) mesh, saving and resuming.

torchrun --standalone --nproc-per-node 4 examples/finetune_fsdp.py --cp 2 --steps 10 --checkpoint run
torchrun --standalone --nproc-per-node 4 examples/finetune_fsdp.py --cp 2 --steps 20 --checkpoint run

Only the first rank ever holds the whole model. `from_pretrained("run/pretrained")` opens the result.
"""

import argparse
import itertools
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from packed_text import packed_rows
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import ringattn


def load_sharded(name: str, device: str) -> PreTrainedModel:
    """Build the model without weights, shard it over all dp x cp ranks, and fill it from the first rank."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
    precision = MixedPrecisionPolicy(torch.bfloat16 if device == "cuda" else None, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=precision)
    model.to_empty(device=device)

    weights, buffers = {}, [None]
    if dist.get_rank() == 0:
        pretrained = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        weights, buffers = pretrained.state_dict(), [dict(pretrained.named_buffers())]
        model.generation_config = pretrained.generation_config
    set_model_state_dict(
        model, weights, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    )
    dist.broadcast_object_list(buffers)  # RoPE's frequencies are in no state dict.
    for buffer_name, buffer in model.named_buffers():
        buffer.copy_(buffers[0][buffer_name])
    return model.train()


def save_pretrained(model: PreTrainedModel, folder: Path) -> None:
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if dist.get_rank() == 0:
        with torch.device("meta"):
            plain = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model.name_or_path))
        plain.generation_config = model.generation_config
        plain.load_state_dict(weights, assign=True)
        plain.tie_weights()
        plain.save_pretrained(folder)
        AutoTokenizer.from_pretrained(model.name_or_path).save_pretrained(folder)
    dist.barrier()


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cp", type=int, default=2, help="ranks that share a sequence")
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=10, help="the step to stop after")
    parser.add_argument("--accumulate", type=int, default=2, help="batches a step")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and save to")
    args = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = ringattn.init_mesh(device, args.cp)
    model = load_sharded(args.model, device)
    cp = ringattn.parallelize(model, mesh["cp"], dp_mesh=mesh["dp"], memory="auto")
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
        save_pretrained(model, args.checkpoint / "pretrained")
    return losses


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    main()
    dist.destroy_process_group()
