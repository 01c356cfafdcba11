"""Train torchtitan's Llama on packed documents, under its FSDP2 and load balancer, with ringattn.

pip install ".[torchtitan]"    # torchtitan 0.4 needs a nightly torch
torchrun --standalone --nproc-per-node 4 examples/torchtitan_llama.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torchtitan.config import ParallelismConfig, TrainingConfig
from torchtitan.config.transform import ContextParallelTransform
from torchtitan.distributed.context_parallel import HeadTailCPLoadBalancer
from torchtitan.distributed.parallelism_context import ParallelismContext
from torchtitan.models.llama3 import build_model_config

from ringattn.integrations.torchtitan import INNER_ATTENTION


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args(argv)
    ranks, device = dist.get_world_size(), "cuda" if torch.cuda.is_available() else "cpu"
    parallelism = ParallelismConfig(
        context_parallel_degree=ranks, context_parallel_load_balancer=HeadTailCPLoadBalancer.Config()
    )
    context = ParallelismContext(1, 1, ranks, 1, 1, 1, ranks, enable_sequence_parallel=False)

    config = build_model_config("debugmodel", parallelism=parallelism)
    config = ContextParallelTransform(inner_attention_map=INNER_ATTENTION).transform(
        config
    )  # The one change.
    with torch.device("meta"):
        model = config.build()
    model.parallelize(
        parallelism_context=context,
        training=TrainingConfig(),
        parallelism=parallelism,
        local_compile_regions=[],
        activation_remat=None,
        dump_folder="",
    )
    torch.manual_seed(0)
    with torch.no_grad():
        model.to_empty(device=device).init_weights()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []

    for step in range(args.steps):
        cut = (step + 1) * args.tokens // (args.steps + 1)  # Positions that restart mark the documents.
        positions = torch.cat([torch.arange(cut), torch.arange(args.tokens - cut)]).to(device)
        batch = {"input": positions % 50, "labels": (positions + 1) % 50, "positions": positions}
        with context.activate_spmd():
            ids, labels, keywords, _ = model.preprocess_inputs(
                batch, parallelism_context=context, parallelism=parallelism
            )
            logits = model(ids, **keywords)
            loss = torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum") / args.tokens
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach())
        losses.append(loss.item())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    main()
    dist.destroy_process_group()
