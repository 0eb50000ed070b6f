"""One file for each kind of layer."""

from perf_recipes.model.layers.attention import Attention
from perf_recipes.model.layers.base import DecoderLayer
from perf_recipes.model.layers.compressed_attention import (
    CompressedSparseAttention,
    HeavilyCompressedAttention,
    WindowAttention,
)
from perf_recipes.model.layers.delta_net import GatedDeltaNet
from perf_recipes.model.layers.latent_attention import LatentAttention
from perf_recipes.model.layers.mamba import Mamba
from perf_recipes.model.layers.megakernel import MegakernelExperts
from perf_recipes.model.layers.mlp import Mlp
from perf_recipes.model.layers.moe import MixtureOfExperts

KINDS: list[type[DecoderLayer]] = [
    Mamba,
    Attention,
    LatentAttention,
    GatedDeltaNet,
    WindowAttention,
    HeavilyCompressedAttention,
    CompressedSparseAttention,
    Mlp,
    MixtureOfExperts,
    MegakernelExperts,
]
"""A symbol stands for the last kind that has it and that applies to the config."""
