"""Context-parallel convolution and recurrent layers, with flash-linear-attention's names and layouts."""

from ringattn.layers.convolution import causal_conv1d
from ringattn.layers.delta_rule import chunk_gated_delta_rule, chunk_kda
from ringattn.layers.mamba import mamba_chunk_scan_combined

__all__ = ["causal_conv1d", "chunk_gated_delta_rule", "chunk_kda", "mamba_chunk_scan_combined"]
