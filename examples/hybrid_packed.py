"""Train a hybrid model, with Gated DeltaNet and attention layers, on packed text.

torchrun --standalone --nproc-per-node 2 examples/hybrid_packed.py

The model is a small random Qwen3.5 that reads bytes. Pass --model for a pretrained one.
"""

import argparse
import os

import torch
import torch.distributed as dist
from packed_text import packed_rows
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, Qwen3_5TextConfig

import ringattn


def small_model(vocab_size: int) -> torch.nn.Module:
    config = Qwen3_5TextConfig(
        vocab_size=vocab_size,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        layer_types=["linear_attention"] * 3 + ["full_attention"],
        num_attention_heads=4,
        num_key_value_heads=2,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
    )
    return AutoModelForCausalLM.from_config(config)


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a name or a folder")
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = ringattn.init_mesh(device)["cp"]
    torch.manual_seed(0)
    if args.model:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    else:
        tokenizer = ByT5Tokenizer()
        model = small_model(len(tokenizer))
    model.train().gradient_checkpointing_enable()

    cp = ringattn.parallelize(model, mesh)
    for module in (*model.model.layers, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5 if args.model else 3e-3)

    # Each document starts from a fresh recurrent state, whichever ranks hold it.
    rows, losses = packed_rows(tokenizer, args.seq_len), []
    for step, batch in zip(range(args.steps), DataLoader(rows, sampler=cp.sampler(rows)), strict=False):
        loss = model(**cp.shard_batch(batch)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(cp.global_loss(loss).item())
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    main()
    dist.destroy_process_group()
