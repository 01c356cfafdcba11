"""Train Megatron-Core's GPTModel on packed documents, with ringattn and without TransformerEngine.

pip install ".[megatron]"    # on Python 3.12
torchrun --standalone --nproc-per-node 4 examples/megatron_gpt.py --cp 2 --tp 2
"""

import argparse
import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

import ringattn
from ringattn.integrations.megatron import CoreAttention

VOCAB = 128


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cp", type=int, default=2)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args(argv)
    parallel_state.initialize_model_parallel(args.tp, context_parallel_size=args.cp)
    model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)
    device = torch.device(torch.cuda.current_device())

    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        tensor_model_parallel_size=args.tp,
        context_parallel_size=args.cp,
        hidden_dropout=0.0,
        use_cpu_initialization=True,
    )
    spec = get_gpt_layer_local_spec()
    spec.submodules.self_attention.submodules.core_attention = CoreAttention  # The one change.
    model = GPTModel(config, spec, VOCAB, 4096, position_embedding_type="rope").to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    replicas, losses = parallel_state.get_data_parallel_group(with_context_parallel=True), []
    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    for step in range(args.steps):
        # Megatron cuts each document into 2 x CP equal chunks. A zigzag sharder takes the same ones.
        lengths = 2 * args.cp * torch.randint(1, 20, (4,), generator=generator)
        edges = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int().to(device)
        group, total = parallel_state.get_context_parallel_group(), int(edges[-1])
        sharder = ringattn.ZigzagSharder(group, total, cu_seqlens=edges, per_document=True)
        ids = sharder.shard(torch.arange(total, device=device)[None] % VOCAB, dim=1)
        longest = int(lengths.max())
        pack = PackedSeqParams("thd", edges, edges, max_seqlen_q=longest, max_seqlen_kv=longest)

        loss = model(ids, None, None, labels=(ids + 1) % VOCAB, packed_seq_params=pack).mean()
        loss.backward()
        for tensor in (loss.detach(), *(p.grad for p in model.parameters())):  # Or use Megatron's DDP.
            dist.all_reduce(tensor.div_(replicas.size()), group=replicas)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {losses[-1]:.3f}")
    parallel_state.destroy_model_parallel()
    return losses


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    main()
    dist.destroy_process_group()
