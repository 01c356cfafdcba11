"""ringattn and its peers. Each takes a model and a mesh, and gives a function that runs one step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import ringattn
from scripts.benchmark.contenders import torch_cp_on_cudnn

Step = Callable[[Tensor, Tensor], object]  # Given the whole sequence's ids and positions.
_LOSS_CHUNK = 2048  # Tokens.


def ours(memory: Any, model: Any, mesh: DeviceMesh) -> Step:
    cp = ringattn.parallelize(model, mesh, memory=memory, link_speed=300)
    cp._replicas._lines = []  # FSDP would see to the weights, and the link's peers have only noise to send.

    def step(ids: Tensor, positions: Tensor) -> object:
        shard = cp.shard_batch({"input_ids": ids, "labels": ids, "position_ids": positions})
        model(**shard).loss.backward()
        return shard["ringattn_shard"].recipe

    return step


def trl_recipe(model: Any, mesh: DeviceMesh) -> Step:
    """torch's context parallelism on cuDNN, a chunked loss, and checkpoints that are offloaded."""
    _offload_checkpoints(model)

    def step(ids: Tensor, positions: Tensor) -> None:
        buffers = [each.to(mesh.device_type, copy=True) for each in (ids, positions)]
        with torch_cp_on_cudnn(mesh, buffers, dim=1):
            _with_chunked_loss(model, *buffers)

    return step


def ringmaster(model: Any, mesh: DeviceMesh) -> Step:
    """`axolotl-ringmaster`, with the same loss and checkpoints, since it leaves memory to its host."""
    import ringmaster as library

    # Ulysses is its own choice within a node.
    config = library.RingmasterConfig(size=mesh.size(), backend=library.Backend.ULYSSES)
    runtime = library.setup(
        config, num_kv_heads=model.config.num_key_value_heads, device_mesh=mesh, inner_attn="sdpa"
    )
    model.set_attn_implementation(runtime.attn_implementation)
    _offload_checkpoints(model)

    def step(ids: Tensor, positions: Tensor) -> None:
        own = (
            each.chunk(mesh.size(), 1)[mesh.get_local_rank()].to(mesh.device_type)
            for each in (ids, positions)
        )
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            _with_chunked_loss(model, *own)

    return step


def _offload_checkpoints(model: Any) -> None:
    """As transformers' own offloading does, on the compute stream."""

    def offloaded(forward: Any, hidden: Tensor, **kwargs: Any) -> Tensor:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return checkpoint(partial(forward, **kwargs), hidden, use_reentrant=False)

    for layer in model.model.layers:
        layer.forward = partial(offloaded, layer.forward)


def _with_chunked_loss(model: Any, ids: Tensor, positions: Tensor) -> None:
    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(hidden).float(), targets, reduction="sum")

    # A mask that is ready made, so that transformers builds none and takes no zigzag positions for a pack.
    mask = {"full_attention": None}
    hidden = model.model(ids, position_ids=positions, attention_mask=mask, use_cache=False)[0]
    chunks = zip(hidden[0].split(_LOSS_CHUNK), ids[0].split(_LOSS_CHUNK), strict=True)
    (sum(checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks) / ids.numel()).backward()


def contender(name: str) -> Callable[[Any, DeviceMesh], Step]:
    """A peer's name, "auto", or the switches of a `Memory` joined by +."""
    if peer := {"TRL": trl_recipe, "ringmaster": ringmaster}.get(name):
        return peer
    switches = {switch: True for switch in name.split("+") if switch != "plain"}
    return partial(ours, "auto" if name == "auto" else ringattn.Memory(**switches))
