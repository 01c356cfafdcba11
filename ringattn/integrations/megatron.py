"""A core attention for Megatron-Core's layer specs, on Megatron's own shards and groups.

    spec = get_gpt_layer_local_spec()
    spec.submodules.self_attention.submodules.core_attention = ringattn.integrations.megatron.CoreAttention

It needs no TransformerEngine, and uses only ringattn's public names.
"""

from contextlib import nullcontext
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import resolve_cp_group
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import is_layer_window_attention, make_sharded_tensors_for_checkpoint
from torch import Tensor

import ringattn

_STRATEGIES = {None: "auto", "p2p": "ring", "all_gather": "allgather", "a2a": "ulysses"}
_REFUSED_SETTINGS = (
    "qk_clip",
    "log_max_attention_logit",
    "fp8_dot_product_attention",
    "fp8_multi_head_attention",
    "batch_invariant_mode",
)


class CoreAttention(MegatronModule):
    """Megatron builds it. In a subclass, `link_speed` is the sharders' option of that name."""

    link_speed: float | None = None

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
        cp_comm_type: str | None = None,
        pg_collection: Any = None,
    ) -> None:
        super().__init__(config)
        refused = [name for name in _REFUSED_SETTINGS if getattr(config, name)]
        refused += [f"cp_comm_type={cp_comm_type!r}"] if cp_comm_type not in _STRATEGIES else []
        refused += [f"attention_type={attention_type!r}"] if attention_type != "self" else []
        refused += [f"cuda_graph_impl={config.cuda_graph_impl!r}"] if config.cuda_graph_impl != "none" else []
        if refused:
            raise ValueError(f"ringattn's core attention cannot honour {', '.join(refused)}.")
        self.groups = pg_collection or ProcessGroupCollection.use_mpu_process_groups(["tp", "cp"])
        self.attn_mask_type = attn_mask_type
        self.dropout = config.attention_dropout if attention_dropout is None else attention_dropout
        has_window = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        self.options: dict[str, Any] = {
            "scale": softmax_scale or (k_channels or config.kv_channels) ** -0.5,
            "window_size": tuple(config.window_size) if has_window else None,
            "softcap": config.attn_logit_softcapping,
            "strategy": _STRATEGIES[cp_comm_type],
            "layer_idx": layer_number,
        }
        # Megatron's name for sinks, under which its checkpoints have them.
        self.softmax_offset = None if config.softmax_type == "vanilla" else self._sinks(config)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        mask_type, pack = (attn_mask_type or self.attn_mask_type).name, packed_seq_params
        is_packed = pack is not None and pack.qkv_format == "thd"
        if attention_bias is not None:
            raise ValueError("ringattn's core attention cannot honour attention_bias.")
        if "padding" in mask_type and not is_packed:
            raise ValueError(
                f"ringattn's core attention honours attn_mask_type={mask_type} only in THD packs."
            )
        group = resolve_cp_group(getattr(self.groups, "cp", None), pack)
        shape = (
            group,
            len(query) * (group.size() if group else 1),
            self.config.attention_cp_layout,
            self.link_speed,
        )
        dropout = self.dropout if self.training else 0.0
        # Each tensor-parallel rank must drop other pairs. Sequence parallelism forks the generator itself.
        forks = dropout and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if forks else nullcontext():
            out = ringattn.attention(
                query,
                key,
                value,
                self._packed_sharder(pack, shape) if is_packed else _plain_sharder(*shape),
                is_causal="causal" in mask_type,
                attn_mask=None if attention_mask is None or is_packed else ~attention_mask,
                dropout_p=dropout,
                sinks=self.softmax_offset,
                layout="thd" if is_packed else "sbhd",
                **self.options,
            )
        return out.flatten(-2).contiguous()

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        own = self.state_dict(keep_vars=True)
        groups = {"tp_group": self.groups.tp, "dp_cp_group": metadata["dp_cp_group"]}
        return make_sharded_tensors_for_checkpoint(
            own, prefix, {"softmax_offset": 0}, sharded_offsets, **groups
        )

    def _sinks(self, config: Any) -> Tensor:
        heads = config.num_attention_heads // self.groups.tp.size()
        sinks = torch.zeros(heads, dtype=config.params_dtype, device=torch.cuda.current_device())
        if config.softmax_type == "off-by-one":
            return sinks
        learned = torch.nn.Parameter(config.init_method(sinks) if config.perform_initialization else sinks)
        tensor_parallel.set_tensor_model_parallel_attributes(learned, True, 0, 1)
        return learned

    def _packed_sharder(self, pack: Any, shape: tuple[Any, ...]) -> ringattn.Sharder:
        """The layers share one. A layer that meets the pack again reads it anew: it may be refilled."""
        readers = vars(pack).setdefault("ringattn_readers", set())
        if not readers or self.options["layer_idx"] in readers:
            readers.clear()
            key: Any = *shape, *_boundaries(pack)
            if vars(pack).get("ringattn_key") != key:
                vars(pack).update(ringattn_sharder=_sharder(*key), ringattn_key=key)
        readers.add(self.options["layer_idx"])
        return pack.ringattn_sharder


def _boundaries(pack: Any) -> list[list[int]]:
    """Where the documents start with their padding, and where they would without it."""
    sides = [
        [(plain if padded is None else padded).tolist(), plain.tolist()]
        for padded, plain in (
            (pack.cu_seqlens_q_padded, pack.cu_seqlens_q),
            (pack.cu_seqlens_kv_padded, pack.cu_seqlens_kv),
        )
    ]
    if sides[0] != sides[1]:
        raise ValueError("ringattn's core attention needs cu_seqlens_kv to equal cu_seqlens_q.")
    return sides[0]


def _sharder(
    group: Any, length: int, layout: str, link_speed: float | None, padded: list[int], plain: list[int]
) -> ringattn.Sharder:
    valid = torch.ones(1, length, dtype=torch.bool, device="cpu")
    for (start, stop), (first, last) in zip(pairwise(padded), pairwise(plain), strict=True):
        valid[0, start + last - first : stop] = False
    options: Any = {
        "cu_seqlens": padded,
        "padding_mask": None if valid.all() else valid,
        "link_speed": link_speed,
    }
    if layout == "contiguous" or group is None or group.size() == 1:
        return ringattn.EquipartitionSharder(group, length, **options)
    if any(edge % (2 * group.size()) for edge in padded):
        raise ValueError(
            f"Megatron pads each sequence to a multiple of 2 x CP, but these end at {padded[1:]}."
        )
    return ringattn.ZigzagSharder(group, length, per_document=True, **options)


@lru_cache(maxsize=16)
def _plain_sharder(group: Any, length: int, layout: str, link_speed: float | None) -> ringattn.Sharder:
    return _sharder(group, length, layout, link_speed, [0, length], [0, length])
