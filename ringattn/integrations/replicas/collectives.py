"""Copy, average and compare parameters between ranks.

Each works along *lines*: the ranks that differ from this one in one dimension of a mesh. A line is passed
over for a parameter that FSDP2 has sharded along it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ringattn._torch.private import version
from ringattn.comm import Group
from ringattn.sharders.dtensor import is_dtensor

BUCKET_BYTES = 25 << 20  # As DDP's. A LoRA has hundreds of gradients, each too small to fill a link.
_ROUNDING = 1e-3  # Of a tensor's norm.
_averaged = WeakIdKeyDictionary()  # Each gradient's version when it was last averaged.


def lines_of(group: Group) -> list[Group]:
    return [Group([axis], group.device_type) for axis in group.axes if len(axis.members) > 1]


@torch.no_grad()
def equalize_weights(parameters: list[nn.Parameter], lines: list[Group]) -> None:
    """Give every rank the first rank's weights, as DDP does. Only those that differ travel."""
    for line in lines:
        # A quantized weight means nothing without its scales.
        own = [p for p in parameters if p.is_floating_point() and type(_local(p.detach())) is Tensor]
        if own := [p for p in own if _is_replicated(p, line)]:
            device = line.control_device(own[0].device)
            sums = line.all_gather(torch.stack([_sum_and_norm(p).to(device) for p in own]))
            for parameter, differs in zip(own, (sums != sums[0]).any((0, 2)).tolist(), strict=True):
                if differs:
                    weights = _local(parameter.detach())
                    weights.copy_(line.broadcast(weights.to(device)))


@torch.no_grad()
def average_gradients(parameters: list[nn.Parameter], lines: list[Group]) -> None:
    """Of those that have changed since their last average. A mean is linear, so they may accumulate."""
    parameters = [p for p in parameters if p.requires_grad]
    if not (parameters and lines):
        return
    # An expert that none of this rank's tokens reached has no gradient here, and may have one elsewhere.
    flags = torch.tensor([_is_new_and_sparse(p.grad) for p in parameters])
    anywhere = _on_any_rank(flags, lines, parameters[0].device)
    pending = {p: is_sparse for p, (is_new, is_sparse) in zip(parameters, anywhere, strict=True) if is_new}
    for bucket, its_lines in _buckets(pending, lines):
        grads = [_dense_gradient(parameter) for parameter in bucket]
        _average_together([_local(grad) for grad in grads], its_lines)
        for parameter, grad in zip(bucket, grads, strict=True):
            parameter.grad = grad = grad.to_sparse(1) if pending[parameter] else grad
            _averaged[grad] = version(grad)
        del grads  # A sparse gradient's dense copy is as large as the whole embedding.


def was_averaged(parameter: nn.Parameter) -> bool:
    return parameter.grad is not None and parameter.grad in _averaged


@torch.no_grad()
def first_to_differ(parameters: list[nn.Parameter], lines: list[Group]) -> nn.Parameter | None:
    """One whose weights or gradient differ between the ranks by more than rounding, the same on all."""
    if not parameters:
        return None
    tensors = [t for p in parameters for t in (p, torch.zeros(()) if p.grad is None else p.grad)]
    own = torch.stack([_sum_and_norm(tensor).cpu() for tensor in tensors])
    differs = torch.zeros(len(parameters), dtype=torch.bool, device="cpu")
    for line in lines:
        sums = line.all_gather(own.to(line.control_device(parameters[0].device))).cpu()
        apart = (sums - sums[0]).abs().amax((0, 2)) > _ROUNDING * sums[..., 1].amax(0)
        differs |= apart.view(-1, 2).any(1) & differs.new_tensor(
            [_is_replicated(p, line) for p in parameters]
        )
    anywhere = _on_any_rank(differs, lines, parameters[0].device)
    return parameters[anywhere.index(True)] if any(anywhere) else None


def _buckets(
    parameters: Iterable[nn.Parameter], lines: list[Group]
) -> Iterator[tuple[list[nn.Parameter], list[Group]]]:
    """Parameters whose gradients travel in one message, and the lines along which it goes."""
    kinds = defaultdict(list)
    for parameter in parameters:
        replicated = tuple(_is_replicated(parameter, line) for line in lines)
        kinds[replicated, _grad_dtype(parameter), parameter.device].append(parameter)
    for (replicated, *_), alike in kinds.items():
        its_lines, size = list(compress(lines, replicated)), 0
        bucket: list[nn.Parameter] = []
        for parameter in alike:
            if bucket and size + parameter.nbytes > BUCKET_BYTES:
                yield bucket, its_lines
                bucket, size = [], 0
            bucket.append(parameter)
            size += parameter.nbytes
        yield bucket, its_lines


def _dense_gradient(parameter: nn.Parameter) -> Tensor:
    if (grad := parameter.grad) is None:
        grad = torch.zeros_like(parameter, dtype=_grad_dtype(parameter))
    return (grad.to_dense() if grad.is_sparse else grad).contiguous()


def _grad_dtype(parameter: nn.Parameter) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype


def _average_together(tensors: list[Tensor], lines: list[Group]) -> None:
    """In place. A single tensor may be large, and is not copied."""
    if not lines:
        return
    flat = torch.cat([t.flatten() for t in tensors]) if len(tensors) > 1 else tensors[0].flatten()
    for line in lines:
        line.sum_in_place(flat.div_(line.size))
    for tensor, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(mean.view_as(tensor))


def _is_new_and_sparse(grad: Tensor | None) -> tuple[bool, bool]:
    return (False, False) if grad is None else (_averaged.get(grad) != version(grad), grad.is_sparse)


def _on_any_rank(flags: Tensor, lines: list[Group], device: torch.device) -> list[Any]:
    for line in lines:
        flags = line.all_reduce(flags.to(line.control_device(device), torch.int32))
    return flags.bool().tolist()


def _is_replicated(parameter: Any, line: Group) -> bool:
    """Whether the ranks of a line hold the same part of a parameter."""
    if not is_dtensor(parameter):
        return True
    ranks = parameter.device_mesh.mesh
    places = torch.isin(ranks, ranks.new_tensor(line.axes[0].members)).nonzero()
    sharded = [dim for dim, placement in enumerate(parameter.placements) if not placement.is_replicate()]
    return bool((places[:, sharded] == places[0, sharded]).all())


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def _sum_and_norm(tensor: Tensor) -> Tensor:
    values = (tensor.coalesce().values() if tensor.is_sparse else _local(tensor)).float()
    return torch.stack([values.sum(), values.norm()]).nan_to_num()
