"""Put the portable backend's kernels where Megatron-Core's specs offer no slot for them."""

from perf_recipes.runtime.backends.portable.linear import ReplicatedLinear, parallel_linear
from perf_recipes.runtime.backends.portable.norm import GroupNorm, Norm
from perf_recipes.runtime.backends.portable.provider import PortableSpecProvider
from perf_recipes.runtime.patches.patch import Patch

_LAYERS = "megatron.core.tensor_parallel.layers"
_MAMBA = "megatron.core.ssm.mamba_mixer"
_MOE = "megatron.core.transformer.moe.moe_layer"

PATCHES: tuple[Patch, ...] = (
    Patch(
        f"{_LAYERS}:ColumnParallelLinear._forward_impl",
        lambda _: parallel_linear,
        "The models name this class for their output layer, so a subclass cannot bring it a faster matmul.",
    ),
    Patch(
        f"{_LAYERS}:RowParallelLinear._forward_impl",
        lambda _: parallel_linear,
        "Its matmul adds to the main gradient in place only through Apex, and is slow in BF16 on most CPUs.",
    ),
    Patch(
        f"{_LAYERS}:_grad_accum_fusion_available",
        lambda _: True,
        "gradient_accumulation_fusion is refused without Apex, which our matmul does not need.",
    ),
    Patch(
        "megatron.core.models.common.language_module.language_module:get_backend_from_config",
        lambda _: PortableSpecProvider,
        "The models take their cross-entropy from one of three built-in providers, never from ours.",
    ),
    Patch(
        "megatron.core.transformer.multi_latent_attention:TELinear",
        lambda _: ReplicatedLinear,
        "Latent attention accepts no unsharded down projection but Transformer Engine's.",
    ),
    Patch(f"{_MOE}:HAVE_TE", lambda _: True, "Latent MoE asserts that Transformer Engine is installed."),
    Patch(f"{_MOE}:TELinear", lambda _: ReplicatedLinear, "Latent MoE's projections are Transformer Engine's."),
    Patch(f"{_MOE}:TENorm", lambda _: Norm, "Latent MoE's norm is Transformer Engine's."),
    Patch(f"{_MAMBA}:HAVE_MAMBA_SSM", lambda _: True, "The mixer demands mamba_ssm even when given another scan."),
    Patch(f"{_MAMBA}:ExtendedRMSNorm", lambda _: GroupNorm, "The mixer's norm is mamba_ssm's."),
)
