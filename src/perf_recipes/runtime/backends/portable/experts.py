"""A rank's routed experts, with their weights stacked so that one grouped matmul serves them all."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, ShardedTensorFactory
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import CheckpointWithoutOutput
from megatron.core.tensor_parallel.layers import set_tensor_model_parallel_attributes
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker, get_expert_parallel_rng_tracker_name
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from torch import Tensor, nn

from perf_recipes.runtime.backends.portable.activation import expert_activation
from perf_recipes.runtime.backends.portable.grouped_matmul import grouped_linear
from perf_recipes.runtime.backends.portable.parameters import initial_device, training_device
from perf_recipes.runtime.backends.portable.quantization.matmuls import QuantizedLinear, quantized_grouped_linear

type _Offsets = tuple[tuple[int, int, int], ...]


class ExpertLinear(nn.Module):
    """One linear of every local expert: ``weight`` is ``[experts, outputs, inputs]``.

    Args:
        shape: Of ``weight``, on this rank.
        split_axis: The axis of one expert's matrix that expert tensor parallelism divides.
        gated: The outputs are a gate half and an up half, each divided on its own.
    """

    quantized: QuantizedLinear | None = None

    def __init__(
        self,
        shape: tuple[int, int, int],
        config: TransformerConfig,
        groups: ProcessGroupCollection,
        init_method: Callable[[Tensor], object],
        *,
        split_axis: int,
        gated: bool = False,
    ) -> None:
        super().__init__()
        self.groups, self.split_axis, self.parts = groups, split_axis, 2 if gated else 1
        weight = torch.empty(shape, dtype=config.params_dtype, device=training_device())  # where the tracker draws
        if config.perform_initialization:
            with get_cuda_rng_tracker().fork(get_expert_parallel_rng_tracker_name()):
                init_method(weight)
        self.weight = nn.Parameter(weight.to(initial_device(config)))
        set_tensor_model_parallel_attributes(self.weight, True, 1 + split_axis, self.parts)
        # Megatron-Core allows experts a bias only where they are not divided.
        self.bias = nn.Parameter(self.weight.new_zeros(shape[:2])) if config.add_bias_linear else None
        if self.bias is not None:
            set_tensor_model_parallel_attributes(self.bias, True, 1, self.parts)
        for parameter in self.parameters():
            # False has DDP reduce the gradient among the experts' own data-parallel ranks.
            parameter.allreduce = (  # type: ignore[attr-defined]
                config.expert_model_parallel_size == 1
                and config.expert_tensor_parallel_size == config.tensor_model_parallel_size
            )

    def forward(self, x: Tensor, counts: list[int], bias_weights: Tensor | None = None) -> Tensor:
        """``bias_weights`` has a factor for each row's bias, to match an input that has been weighted already."""
        if self.quantized:
            y = quantized_grouped_linear(x, self.weight, counts, self.quantized)
        else:
            y = grouped_linear(x, self.weight, counts)
        if self.bias is None:
            return y
        biases = torch.cat([bias.expand(count, -1) for bias, count in zip(self.bias, counts, strict=True)])
        return y + (biases if bias_weights is None else (biases * bias_weights[:, None]).to(y.dtype))

    def get_extra_state(self) -> None:
        """An empty entry where Transformer Engine keeps its scales, so that checkpoints have the same keys."""

    def set_extra_state(self, state: object) -> None:
        """Transformer Engine's scales mean nothing here."""

    def checkpoint_entries(self, prefix: str, name: str, layer_offsets: _Offsets) -> dict[str, Any]:
        """Entries that store each expert as Megatron-Core's own expert modules do."""
        local, ep, tp = len(self.weight), self.groups.ep, self.groups.expt_tp
        expert_offsets = [
            (*layer_offsets, (len(layer_offsets), ep.rank() * local + index, ep.size() * local))
            for index in range(local)
        ]
        leading = len(layer_offsets) + 1

        def split(key: str, stacked: Tensor, replica_id: Any, flattened_range: slice | None) -> list[ShardedTensor]:
            axis = leading + (self.split_axis if stacked.dim() == 3 else 0)
            return [
                ShardedTensor.from_rank_offsets(
                    key,
                    piece,
                    *offsets,
                    (axis, part * tp.size() + tp.rank(), self.parts * tp.size()),
                    replica_id=replica_id,
                    prepend_axis_num=leading,
                )
                for offsets, matrix in zip(expert_offsets, stacked.detach(), strict=True)
                for part, piece in enumerate(matrix.chunk(self.parts))
            ]

        def merge(pieces: list[Tensor]) -> Tensor:
            return torch.cat(pieces).view(local, -1, *pieces[0].shape[1:])

        key, replica = f"{prefix}experts.{name}", self.groups.expt_dp.rank()
        extra_states = []
        for offsets in expert_offsets:
            _, offset, shape = zip(*offsets, strict=True)
            extra_states.append(ShardedObject(f"{key}._extra_state", None, shape, offset, (0, tp.rank(), replica)))
        return {f"{prefix}{name}._extra_state": extra_states} | {
            f"{prefix}{name}.{kind}": ShardedTensorFactory(f"{key}.{kind}", parameter, split, merge, (0, 0, replica))
            for kind, parameter in self.named_parameters()
        }


class GroupedExperts(MegatronModule):
    """Megatron-Core's ``experts`` slot. The token dispatcher does all of the communication."""

    def __init__(
        self, num_local_experts: int, config: TransformerConfig, pg_collection: ProcessGroupCollection, **_: object
    ) -> None:
        super().__init__(config)
        gated = config.gated_linear_unit
        outer = config.moe_latent_size or config.hidden_size
        inner, remainder = divmod(config.moe_ffn_hidden_size, pg_collection.expt_tp.size())
        if remainder:
            raise ValueError("model.moe_ffn_hidden_size must be a multiple of model.expert_tensor_parallel_size.")
        up, down = (num_local_experts, inner * (2 if gated else 1), outer), (num_local_experts, outer, inner)
        self.linear_fc1 = ExpertLinear(up, config, pg_collection, config.init_method, split_axis=0, gated=gated)
        self.linear_fc2 = ExpertLinear(down, config, pg_collection, config.output_layer_init_method, split_axis=1)
        activation = expert_activation(config)
        assert activation is not None, "the provider chooses other experts for any other activation"
        self.activation = activation
        self.recompute = config.recompute_granularity == "selective" and "moe_act" in config.recompute_modules

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        """``tokens`` come sorted by expert, and leave weighted by their routing ``probs``."""
        counts = tokens_per_expert.tolist()
        inner = self.linear_fc1(tokens, counts)
        if not self.recompute:
            return self.linear_fc2(self.activation(inner, probs), counts, probs), None
        checkpoint = CheckpointWithoutOutput()
        output = self.linear_fc2(checkpoint.checkpoint(self.activation, inner, probs), counts, probs)
        checkpoint.discard_output_and_register_recompute(output)
        return output, None

    def backward_dw(self) -> None:
        """Nothing is left to do: weight gradients are never delayed."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: _Offsets = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        if metadata and metadata.get("singleton_local_shards"):
            raise NotImplementedError("The portable backend's experts are not stored as singleton local shards.")
        return {
            **self.linear_fc1.checkpoint_entries(prefix, "linear_fc1", sharded_offsets),
            **self.linear_fc2.checkpoint_entries(prefix, "linear_fc2", sharded_offsets),
        }
