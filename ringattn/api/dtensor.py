"""`DTensor` inputs: heads sharded by tensor parallelism, tokens by the sharder."""

from typing import Any

from torch import Tensor

from ringattn.api.arguments import token_dim
from ringattn.plan.ranges import Range
from ringattn.sharders import Sharder, plan_of
from ringattn.sharders.dtensor import context_dims, from_local, is_dtensor


class Distributed:
    """How the query is spread over its mesh. It unwraps the inputs, and wraps the outputs likewise."""

    def __init__(self, query: Any, layout: str) -> None:
        self.mesh, self.placements, self.shape = query.device_mesh, query.placements, query.shape
        self.head_dim, self.token_dim = layout.index("h"), token_dim(layout)
        self._spans, own = self._heads_by_rank(query.shape[self.head_dim])
        self.heads = self._spans[own]
        if any(start == stop for start, stop in self._spans):
            raise ValueError(
                f"query's {query.shape[self.head_dim]} heads are sharded as {self._spans}; expected at least "
                "a head for each rank. Replicate them instead."
            )

    def _heads_by_rank(self, heads: int) -> tuple[list[Range], int]:
        """Every rank's heads, so that all reach one verdict, and which are this rank's."""
        spans, own = [(0, heads)], 0
        for dim, placement in enumerate(self.placements):
            if placement.is_shard(self.head_dim):
                ranks = self.mesh.size(dim)
                spans = [_chunk(span, ranks, rank) for span in spans for rank in range(ranks)]
                own = own * ranks + self.mesh.get_local_rank(dim)
        return spans, own

    def local(self, name: str, tensor: Any, sharder: Sharder | None) -> Tensor:
        """This rank's part of query, key or value."""
        from torch.distributed.tensor import Partial, Replicate, Shard

        if not is_dtensor(tensor) or tensor.device_mesh != self.mesh:
            raise TypeError(
                f"query is a DTensor but {name} is not one on the same mesh. Pass all three alike."
            )
        dims = context_dims(tensor, sharder)
        whole = sharder is not None and sharder.local_len == sharder.seq_len
        even = sharder is not None and plan_of(sharder).is_even
        gradients = []
        for dim, (own, queries) in enumerate(zip(tensor.placements, self.placements, strict=True)):
            if dim in dims:
                fits = (even and own == Shard(self.token_dim)) or (whole and own == Replicate())
            else:
                fits = own == queries and own in (Replicate(), Shard(self.head_dim))
            if not fits:
                raise ValueError(
                    f"{name} has placements {tensor.placements}; expected Shard({self.token_dim}), evenly, "
                    f"over the sharder's mesh, as sharder.shard gives, and elsewhere Shard({self.head_dim}) "
                    "or Replicate() for query, key and value alike. Redistribute it, or pass local tensors."
                )
            gradients.append(Partial() if dim in dims and own == Replicate() else own)
        heads = tensor.shape[self.head_dim]
        per_key = self.shape[self.head_dim] // max(heads, 1)
        if [(per_key * a, per_key * b) for a, b in self._heads_by_rank(heads)[0]] != self._spans:
            raise ValueError(
                f"{name}'s heads are not sharded in step with the query's. Repeat them until they divide."
            )
        if name == "query" and whole and any(self.mesh.size(dim) > 1 for dim in dims):
            raise ValueError(
                "Replicated queries cannot be a DTensor over the sharder's mesh; pass local tensors."
            )
        return tensor.to_local(grad_placements=gradients)

    def per_head(self, tensor: Any, head_dim: int) -> Tensor | None:
        """This rank's heads of an option that is given for all heads."""
        from torch.distributed.tensor import Partial, Replicate

        if is_dtensor(tensor):
            sharded = [
                self.mesh.get_group(d).group_name for d, p in enumerate(self.placements) if p.is_shard()
            ]
            mesh = tensor.device_mesh
            shares = [
                Partial() if mesh.get_group(d).group_name in sharded else Replicate()
                for d in range(mesh.ndim)
            ]
            tensor = tensor.full_tensor(grad_placements=shares)
        if tensor is None or tensor.dim() < -head_dim or tensor.shape[head_dim] != self.shape[self.head_dim]:
            return tensor
        return tensor.narrow(head_dim, self.heads[0], self.heads[1] - self.heads[0])

    def wrap(self, out: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        return from_local(DTensor, out, self.mesh, list(self.placements), [*self.shape[:-1], out.shape[-1]])

    def wrap_lse(self, lse: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, Shard

        placements = [
            Shard(1 if p.is_shard(self.head_dim) else 2) if p.is_shard() else p for p in self.placements
        ]
        shape = [len(lse), self.shape[self.head_dim], self.shape[self.token_dim]]
        return from_local(DTensor, lse, self.mesh, placements, shape)


def _chunk(span: Range, ranks: int, rank: int) -> Range:
    """DTensor cuts as `torch.chunk` does."""
    start, stop = span
    size = -(-(stop - start) // ranks)
    return min(start + size * rank, stop), min(start + size * (rank + 1), stop)
