"""Put the portable backend's kernels where Megatron-Core's specs offer no slot for them, and skip its idle copies."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Size, Tensor
from torch.distributed import ProcessGroup

from perf_recipes.runtime.backends.portable import matmul
from perf_recipes.runtime.backends.portable.fusion import fused
from perf_recipes.runtime.backends.portable.linear import ReplicatedLinear, parallel_linear
from perf_recipes.runtime.backends.portable.norm import GroupNorm, Norm
from perf_recipes.runtime.backends.portable.permute import collect, spread
from perf_recipes.runtime.backends.portable.provider import PortableSpecProvider
from perf_recipes.runtime.patches.patch import Patch

_LAYERS = "megatron.core.tensor_parallel.layers"
_MAMBA = "megatron.core.ssm.mamba_mixer"
_MOE = "megatron.core.transformer.moe.moe_layer"
_VARIANTS = "megatron.core.transformer.experimental_attention_variant"
_BUFFERS = "megatron.core.distributed.param_and_grad_buffer"
_DISPATCHER = "megatron.core.transformer.moe.token_dispatcher"
_SELF_COPY = "Among one rank it changes nothing, yet Gloo copies the whole model to do it."


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    def call(output: Tensor, source: Tensor, *, group: ProcessGroup, **options: Any) -> Any:
        if group.size() == 1 and output.data_ptr() == source.data_ptr():
            return None
        return collective(output, source, group=group, **options)

    return call


def _unless_sorted(sort: Callable[..., Any]) -> Callable[..., Any]:
    def call(tokens: Tensor, sizes: Tensor, order: Tensor, probs: Tensor | None = None, fused: bool = False) -> Any:
        if not fused and order.tolist() == list(range(len(order))):
            return tokens, probs
        return sort(tokens, sizes, order, probs=probs, fused=fused)

    return call


def _permuting_by_rows(permute: Callable[..., Any]) -> Callable[..., Any]:
    def call(tokens: Tensor, *args: Any, **options: Any) -> Any:
        if options.get("fused"):
            return permute(tokens, *args, **options)
        # Given rows of no width, it works out the order and moves nothing.
        _, probs, order, *rest = permute(tokens.new_empty(len(tokens), 0), *args, **options)
        return spread(tokens, order), probs, order, *rest

    return call


def _unpermuting_by_rows(unpermute: Callable[..., Any]) -> Callable[..., Any]:
    def call(copies: Tensor, order: Tensor, restore_shape: Size, **options: Any) -> Any:
        special = (options.get("probs"), options.get("batch_invariant_inverse_map"))
        if options.get("fused") or any(value is not None for value in special):
            return unpermute(copies, order, restore_shape, **options)
        return collect(copies, order, restore_shape[0])

    return call


def _gating_widened(gating: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(tokens: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        if tokens.is_cpu and not matmul.cpu_multiplies_natively(dtype):
            return gating(tokens, weight, bias, torch.float32).to(dtype)
        return gating(tokens, weight, bias, dtype)

    return call


def _mixing_widened(write: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(mixing: Tensor, *others: Tensor | None) -> Tensor:
        return write(matmul.widened(mixing), *others)

    return call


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
        "megatron.core.models.common.language_module.language_module:get_backend_from_config",
        lambda _: PortableSpecProvider,
        "The models take their cross-entropy from one of three built-in providers, never from ours.",
    ),
    Patch(
        "megatron.core.transformer.multi_latent_attention:TELinear",
        lambda _: ReplicatedLinear,
        "Latent attention accepts no unsharded down projection but Transformer Engine's.",
    ),
    Patch(
        f"{_VARIANTS}.deepseek_v4_hybrid_attention:TELinear",
        lambda _: ReplicatedLinear,
        "Compressed attention accepts no down projection but Transformer Engine's.",
    ),
    Patch(
        f"{_VARIANTS}.csa:rotate_activation",
        lambda _: lambda x: x,
        "The indexer's Hadamard rotation needs a CUDA extension. It turns queries and keys alike, so no score changes.",
    ),
    Patch(f"{_MOE}:HAVE_TE", lambda _: True, "Latent MoE asserts that Transformer Engine is installed."),
    Patch(f"{_MOE}:TELinear", lambda _: ReplicatedLinear, "Latent MoE's projections are Transformer Engine's."),
    Patch(f"{_MOE}:TENorm", lambda _: Norm, "Latent MoE's norm is Transformer Engine's."),
    Patch(
        "megatron.core.transformer.moe.router:router_gating_linear",
        _gating_widened,
        "A router in BF16 multiplies in BF16, however slow that is on the CPU.",
    ),
    Patch(
        "megatron.core.transformer.hyper_connection:native_h_post_bda",
        _mixing_widened,
        "Hyper-connections mix BF16 streams by a BF16 matmul, however slow that is on the CPU.",
    ),
    Patch(f"{_MAMBA}:HAVE_MAMBA_SSM", lambda _: True, "The mixer demands mamba_ssm even when given another scan."),
    Patch(
        f"{_MAMBA}:_check_mamba_sequence_packing_support",
        lambda _: lambda **_: (True, None),
        "For packed sequences the mixer demands causal_conv1d even when given another scan.",
    ),
    Patch(f"{_MAMBA}:ExtendedRMSNorm", lambda _: GroupNorm, "The mixer's norm is mamba_ssm's."),
    Patch(
        "megatron.core.ssm.gated_delta_net.common:HAVE_FLA",
        lambda _: True,
        "The gated delta net demands flash-linear-attention even when given other kernels.",
    ),
    Patch(f"{_BUFFERS}:dist_reduce_scatter_func", _unless_alone, _SELF_COPY),
    Patch(f"{_BUFFERS}:dist_all_gather_func", _unless_alone, _SELF_COPY),
    Patch(f"{_DISPATCHER}:permute", _permuting_by_rows, "Its backward pass scatters."),
    Patch(f"{_DISPATCHER}:unpermute", _unpermuting_by_rows, "It scatters."),
    Patch(
        "megatron.core.models.common.embeddings.rope_utils:_apply_rotary_pos_emb_bshd",
        fused,
        "Without Transformer Engine the rotation is a dozen kernels.",
    ),
    Patch(
        f"{_DISPATCHER}:sort_chunks_by_idxs",
        _unless_sorted,
        "With all experts on one rank it copies the routed tokens into the order that they already have.",
    ),
)
