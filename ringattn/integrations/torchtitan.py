"""torchtitan's context-parallel attention, with its load balancers, documents and masks.

    ContextParallelTransform(inner_attention_map=ringattn.integrations.torchtitan.INNER_ATTENTION)

Each class stands in for one of torchtitan's. They derive from its all-gather attention, and use none of it:
torchtitan lets only that kind have a load balancer. They use only ringattn's public names.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import spmd_types
import torchtitan.config  # noqa: F401  (Its context_parallel module cannot be imported first.)
from torch import Tensor
from torchtitan.distributed.context_parallel import get_token_fragments
from torchtitan.distributed.spmd_types import spmd_mesh_group
from torchtitan.models.common.attention import attention as plain
from torchtitan.models.common.attention import cp_attention, cp_mla, mla

import ringattn


class Shards:
    """A batch's metadata on this rank. It is no tuple, which FSDP and pipelines would take apart."""

    def __init__(self, sharder: ringattn.Sharder, mask: dict[str, Any]) -> None:
        self.sharder, self.mask = sharder, mask


class _Attention(cp_attention.AllGatherKVFlexInnerAttention):
    """In a subclass, `strategy` and `link_speed` are ringattn's options of those names."""

    strategy = "auto"
    link_speed: float | None = None

    def __init__(self, config: Any) -> None:
        plain.InnerAttention.__init__(self)
        window = getattr(config, "window_size", None)
        self.window = (window - 1, 0) if isinstance(window, int) else window or (-1, 0)

    @classmethod
    def prepare_cp_metadata(cls, metadata: Any, *, permutation: Tensor | None) -> Shards:
        mask: dict[str, Any] = {}
        if isinstance(metadata, plain.VarlenAttentionMetadata):
            edges = metadata.cu_seq_q.tolist()
        elif (positions := getattr(metadata, "positions", None)) is not None:
            edges = [0, *((positions[1:] == 0).nonzero()[:, 0] + 1).tolist(), len(positions)]
        else:  # A config of your own has built it.
            edges, mask = [0, metadata.seq_lengths[0]], {"block_mask": metadata}
        group = spmd_mesh_group("cp")
        ranges = get_token_fragments(edges[-1], cp_size=group.size(), permutation=permutation)
        return Shards(
            ringattn.Sharder.from_ranges(group, ranges, cu_seqlens=edges, link_speed=cls.link_speed), mask
        )

    def forward(
        self,
        q_THK: Tensor,
        k_THK: Tensor,
        v_THV: Tensor,
        *,
        attention_metadata: Shards,
        scale: float | None = None,
        score_mod: Any = None,
        enable_gqa: bool = False,
        out_transform: Callable[[Tensor, Tensor], Tensor] | None = None,
        **unknown: Any,
    ) -> Tensor:
        if unknown or score_mod:  # A score_mod would count in torchtitan's order of tokens.
            raise ValueError(f"ringattn cannot honour {', '.join(unknown) or 'score_mod'}.")
        options: Any = attention_metadata.mask or {"window_size": self.window}
        options = options | {"scale": scale, "strategy": self.strategy, "return_lse": bool(out_transform)}
        with spmd_types.no_typecheck():
            result = ringattn.attention(
                q_THK, k_THK, v_THV, attention_metadata.sharder, layout="thd", **options
            )
        results = [result[0], result[1][0].T] if out_transform else [result]
        for tensor in results if spmd_types.is_type_checking() else ():
            spec = spmd_types.get_partition_spec(q_THK)
            spec = spec and spmd_types.PartitionSpec(*spec[: tensor.dim()])
            spmd_types.assert_type(tensor, spmd_types.get_local_type(q_THK), spec)
        return out_transform(*results) if out_transform else result


def _with_positions(block_mask: Any, positions: Tensor) -> Any:
    """The load balancer reads the block mask. The documents say the same, and run on faster kernels."""
    block_mask.positions = positions
    return block_mask


class FlexAttention(_Attention):
    @dataclass(kw_only=True, slots=True)
    class Config(cp_attention.CPInnerAttention.Config, plain.FlexInnerAttention.Config):
        def build_attention_metadata(self, positions: Tensor, **options: Any) -> Any:
            build = plain.FlexInnerAttention.Config.build_attention_metadata
            return _with_positions(build(self, positions, **options), positions)


class SlidingWindowFlexAttention(_Attention):
    @dataclass(kw_only=True, slots=True)
    class Config(cp_attention.CPInnerAttention.Config, plain.SlidingWindowFlexInnerAttention.Config):
        def build_attention_metadata(self, positions: Tensor, **options: Any) -> Any:
            return plain.create_varlen_metadata_for_document(positions)


class VarlenAttention(_Attention):
    @dataclass(kw_only=True, slots=True)
    class Config(cp_attention.CPInnerAttention.Config, plain.VarlenInnerAttention.Config):
        pass


class MLAAttention(cp_mla.AllGatherKVMLAFlexAttention):
    """Each rank expands its own latents."""

    @dataclass(kw_only=True, slots=True)
    class Config(cp_mla.UlyssesMLAAttention.Config):
        inner_attention: Any

        def __post_init__(self) -> None:
            self.inner_attention = _converted(self.inner_attention)

    def __init__(self, config: Any) -> None:
        mla.MLAAttention.__init__(self, config)

    forward = mla.MLAAttention.forward
    prepare_cp_metadata = _Attention.prepare_cp_metadata


INNER_ATTENTION = {
    plain.FlexInnerAttention: FlexAttention,
    plain.SlidingWindowFlexInnerAttention: SlidingWindowFlexAttention,
    plain.VarlenInnerAttention: VarlenAttention,
    mla.MLAAttention: MLAAttention,
}


def _converted(config: Any) -> Any:
    if issubclass(config._owner, _Attention | MLAAttention):
        return config
    if config._owner not in INNER_ATTENTION:
        raise ValueError(f"ringattn has no context-parallel attention for {config._owner.__name__}.")
    kind: Any = INNER_ATTENTION[config._owner]
    return kind.Config(**{field.name: getattr(config, field.name) for field in fields(config)})
