"""Plug in a kernel: write forward and backward, check them, and run them under the ring.

python examples/custom_kernel.py
"""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import ringattn
from ringattn.testing import check_kernel, reference, run_on_ranks


def scores(q: Tensor, k: Tensor, is_causal: bool, scale: float) -> Tensor:
    s = q @ k.mT * scale
    return s + torch.full_like(s, -torch.inf).triu(1) if is_causal else s


class Dense(ringattn.Kernel):
    name = "dense"
    supports = ringattn.Support(dtypes=(torch.float32, torch.float64), deterministic=True)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        s = scores(q, k, is_causal, scale)
        return s.softmax(3) @ v, s.logsumexp(3)

    def backward(
        self,
        grad_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        *,
        is_causal: bool,
        scale: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        # k and v are only some of the keys, so the probabilities must come from the merged `lse`.
        p = (scores(q, k, is_causal, scale) - lse.unsqueeze(3)).exp()
        ds = p * (grad_out @ v.mT - (grad_out * out).sum(3, keepdim=True)) * scale
        return ds @ k, ds.mT @ q, p.mT @ grad_out


def error_on_rank(mesh: DeviceMesh) -> float:
    """The kernel knows nothing of documents, windows or grouped heads, and serves them all."""
    ringattn.register_kernel(Dense())
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, heads, 100, 32, device=mesh.device_type) for heads in (4, 2, 2))
    documents, window = [0, 30, 100], (16, 0)
    sharder = ringattn.BalancedSharder(mesh, 100, cu_seqlens=documents)
    local_q, local_k, local_v = (sharder.shard(tensor, dim=2) for tensor in (q, k, v))
    out = ringattn.attention(
        local_q, local_k, local_v, sharder, window_size=window, strategy="ring", kernel="dense"
    )
    truth = reference(q, k, v, cu_seqlens=documents, window_size=window)
    return (sharder.unshard(out, dim=2) - truth).abs().max().item()


def main() -> None:
    check_kernel(Dense(), dtype=torch.float32, head_size=32)
    print(
        f"The kernel keeps the contract. Largest error on 2 ranks: {max(run_on_ranks(error_on_rank, 2)):.1e}"
    )


if __name__ == "__main__":
    main()
