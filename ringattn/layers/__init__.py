"""A sharded KV cache and indexer; and convolutions and scans, in flash-linear-attention's layouts."""

from ringattn.inference.kv_cache import KVCache
from ringattn.layers.convolution import causal_conv1d
from ringattn.layers.delta_rule import chunk_gated_delta_rule, chunk_kda
from ringattn.layers.indexer import top_keys
from ringattn.layers.mamba import mamba_chunk_scan_combined

__all__ = [
    "KVCache",
    "causal_conv1d",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "mamba_chunk_scan_combined",
    "top_keys",
]
