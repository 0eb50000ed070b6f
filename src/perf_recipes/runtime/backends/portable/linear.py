"""The matmul behind Megatron-Core's column- and row-parallel linears, and the unsharded linear that it lacks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker, get_data_parallel_rng_tracker_name
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from perf_recipes.runtime.backends.portable.matmul import add_product, gradient_buffer, product
from perf_recipes.runtime.backends.portable.parameters import initial_device, replicated
from perf_recipes.runtime.backends.portable.quantization.matmuls import Products, QuantizedLinear


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _start_gather(shard: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Any]:
    whole = shard.new_empty(shard.shape[0] * group.size(), *shard.shape[1:])
    return whole, dist.all_gather_into_tensor(whole, shard.contiguous(), group=group, async_op=True)


class _Linear(torch.autograd.Function):
    """``x @ weight.T``. In the backward pass each collective runs beside a matmul that does not need it."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        sequence_group: dist.ProcessGroup | None,
        reduce_group: dist.ProcessGroup | None,
        dtype: torch.dtype,
        quantized: QuantizedLinear | None,
    ) -> Tensor:
        ctx.save_for_backward(x)  # the shard only: gathering it again is what makes sequence parallelism save memory
        ctx.weight, ctx.sequence_group, ctx.reduce_group = weight, sequence_group, reduce_group
        if sequence_group is not None:
            x, gathering = _start_gather(x, sequence_group)
            gathering.wait()
        ctx.products = products = Products(quantized, x, weight) if quantized else None
        return products.output(x, dtype) if products else product(x, weight.T, dtype)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        (x,), weight, products = ctx.saved_tensors, ctx.weight, ctx.products
        grad_y = grad_y.to(x.dtype).contiguous()
        whole_x, gathering = (x, None) if ctx.sequence_group is None else _start_gather(x, ctx.sequence_group)
        grad_x = partial_grad_x = products.input_gradient(grad_y) if products else product(grad_y, weight, x.dtype)

        reducing = None
        if gathering is not None:
            gathering.wait()
            grad_x = x.new_empty(x.shape)
            reducing = dist.reduce_scatter_tensor(grad_x, partial_grad_x, group=ctx.sequence_group, async_op=True)
        elif ctx.reduce_group is not None:
            reducing = dist.all_reduce(grad_x, group=ctx.reduce_group, async_op=True)

        grad_weight = None
        if ctx.needs_input_grad[1]:
            total, grad_weight = gradient_buffer(weight)
            if products:
                products.add_weight_gradient(total, whole_x)
            else:
                add_product(total, _rows(grad_y).T, _rows(whole_x))
        if reducing is not None:
            reducing.wait()
        return grad_x, grad_weight, None, None, None, None


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    sequence_group: dist.ProcessGroup | None = None,
    reduce_group: dist.ProcessGroup | None = None,
    dtype: torch.dtype | None = None,
    quantized: QuantizedLinear | None = None,
) -> Tensor:
    """``x @ weight.T + bias``.

    Args:
        sequence_group: The ranks that each hold a slice of the first dimension of ``x``.
        reduce_group: The ranks that each hold all of ``x``, and over which its gradient is summed.
        dtype: The result's, if not that of ``x``.
        quantized: The module's quantizers. They see the gathered ``x``, so a tensor's scale is the same on all ranks.
    """
    y: Tensor = _Linear.apply(x, weight, sequence_group, reduce_group, dtype or x.dtype, quantized)
    return y if bias is None else y + bias


def parallel_linear(
    layer: nn.Module,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    allreduce_dgrad: bool,
    sequence_parallel: bool,
    tp_group: dist.ProcessGroup | None,
    grad_output_buffer: list[Tensor] | None = None,
    gtp_remat_size: int = 1,
    output_dtype: torch.dtype | None = None,
    **_: object,
) -> Tensor:
    """:func:`linear` with the signature of ``_forward_impl`` in Megatron-Core's parallel linears."""
    if grad_output_buffer is not None or gtp_remat_size > 1:
        raise NotImplementedError(
            "The portable backend supports neither model.defer_embedding_wgrad_compute nor "
            "model.gtp_weight_remat_size above 1. Unset them, or use the nvidia backend."
        )
    return linear(
        input,
        weight,
        bias,
        sequence_group=tp_group if sequence_parallel else None,
        reduce_group=tp_group if allreduce_dgrad else None,
        dtype=output_dtype,
        quantized=vars(layer).get("quantized"),
    )


class ReplicatedLinear(nn.Module):
    """A linear that every tensor-parallel rank holds whole: the down projections of latent attention and latent MoE."""

    quantized: QuantizedLinear | None = None

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: TransformerConfig,
        init_method: Callable[[Tensor], object],
        bias: bool,
        **_: object,
    ) -> None:
        super().__init__()
        weight = torch.empty(output_size, input_size, dtype=config.params_dtype, device=initial_device(config))
        if config.perform_initialization and config.use_cpu_initialization:
            init_method(weight)
        elif config.perform_initialization:
            with get_cuda_rng_tracker().fork(get_data_parallel_rng_tracker_name()):  # equal on all TP ranks
                init_method(weight)
        self.weight = replicated(weight, config)
        self.bias = replicated(weight.new_zeros(output_size), config) if bias else None

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return linear(x, self.weight, self.bias, quantized=self.quantized), None

    def backward_dw(self) -> None:
        """Nothing is left to do: weight gradients are never delayed."""

    def get_extra_state(self) -> None:
        """An empty entry where Transformer Engine keeps its scales, so that checkpoints have the same keys."""

    def set_extra_state(self, state: object) -> None:
        """Transformer Engine's scales mean nothing here."""
