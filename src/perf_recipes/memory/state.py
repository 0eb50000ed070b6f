"""Weights, gradients and optimizer state, and the buffers whose size follows from the weights alone."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from perf_recipes.config import ConfigContainer
from perf_recipes.config.optimizers import is_layer_wise
from perf_recipes.memory.muon import MuonShare, is_muon_matrix, muon_routers, muon_shares, orthogonalized_shape, owners
from perf_recipes.model.context import Matrix
from perf_recipes.model.layers.base import Layer
from perf_recipes.model.parallel import replicas
from perf_recipes.model.precision import FP32, MXFP8, Format, gradient_format, plain_format
from perf_recipes.model.spec import Block, ModelSpec, local_parameters

GIB = 2**30
STATE_SHARE = 0.6
"""Of a GPU, the most that state takes in a layout that is chosen for the user. The rest is for activations."""
_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "uint8": 1}
_Kind = tuple[Format, Format, bool, bool]
"""Of a parameter: the format of its matmul, that of its storage, whether it is routed, and whether Muon updates it."""


class State(NamedTuple):
    """Bytes on one rank."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    buffers: float = 0
    """Quantized copies of weights, gathered weights and placeholders for gradients."""
    fp32_gradients: float = 0
    """The copy of BF16 gradients that the optimizer's step works on."""
    casts: float = 0
    """The BF16 copy through which the step's new weights are quantized, or what Muon's step works in."""
    remainders_saved: float = 0
    """What FP32 main weights would take beyond the 16 bits that the BF16 weights lack."""


def state_gib(cfg: ConfigContainer) -> float:
    """Weights, gradients and optimizer state on the fullest GPU."""
    model, ranks = StateModel(spec := ModelSpec(cfg)), range(cfg.model.pipeline_model_parallel_size)
    return max(sum(model.of(chunks)[:3]) for chunks in {spec.chunks(rank) for rank in ranks}) / GIB


class StateModel:
    """The bytes for each parameter are those of Megatron-Core's guide to its distributed optimizer, by format."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._cfg = spec, spec.cfg
        self._plain, self._gradient = plain_format(spec.cfg), gradient_format(spec.cfg).bytes
        self._replicas = [replicas(spec.cfg, routed=routed) for routed in (False, True)]
        self._optimizer, self._fp32_gradient, self._spared = _optimizer_bytes(spec.cfg)
        self._parameters: dict[Layer, list[tuple[_Kind, float]]] = {}

    def of(self, chunks: Sequence[Sequence[Block]]) -> State:
        """The state of a rank that holds these stages."""
        cfg, held = self._cfg, self._spec.held(chain(*chunks))
        counts: dict[_Kind, float] = {}
        for layer, times in held.items():
            for kind, count in self._by_format(layer):
                counts[kind] = counts.get(kind, 0) + times * count
        each = [State(), *(self._state(*kind, count) for kind, count in counts.items())]
        each += map(self._muon_state, muon_shares(cfg, held))
        total = State(*map(sum, zip(*each, strict=True)))
        buffers = total.buffers
        if cfg.ddp.use_megatron_fsdp or self._replicas[0].weight_shards > 1:
            buffers += self._gathered(set(chain(*chunks)), held)
        if cfg.model.gradient_accumulation_fusion and cfg.target.backend != "portable":
            # Autograd must be handed some gradient, so one unused tensor of each shape is kept for it.
            linears = [one for layer in held if layer is not self._spec.embedding for one in layer.weights]
            shapes = {(one.outputs.local, one.inputs.local) for one in linears}
            buffers += self._plain.bytes * sum(outputs * inputs for outputs, inputs in shapes)
        # The experts have an optimizer of their own, which steps after the other.
        return total._replace(buffers=buffers, casts=max(state.casts for state in each))

    def _by_format(self, layer: Layer) -> list[tuple[_Kind, float]]:
        """A layer's parameters on this rank."""
        if layer not in self._parameters:
            routers = muon_routers(self._cfg, layer)
            others = layer.other_parameters() - sum(local_parameters(self._cfg, one)[0] for one in routers)
            found = [((self._plain, self._plain, False, False), float(others))]
            for matrix in layer.weights + routers:
                (weights, biases), routed = local_parameters(self._cfg, matrix), bool(matrix.experts)
                found.append(
                    ((matrix.format, matrix.stored, routed, is_muon_matrix(self._cfg, layer, matrix)), weights)
                )
                found += [((self._plain, self._plain, routed, False), biases)] if biases else []
            self._parameters[layer] = found
        return self._parameters[layer]

    def _state(self, used: Format, stored: Format, routed: bool, by_muon: bool, count: float) -> State:
        ranks, _, weight_shards, gradient_shards, optimizer_shards = self._replicas[routed]
        updated = 0 if by_muon else count / (ranks if is_layer_wise(self._cfg) else optimizer_shards)
        weight, via_gradients = stored.both_ways, self._cfg.mixed_precision.reuse_grad_buf_for_mxfp8_param_ag
        if stored == MXFP8 and not via_gradients and not self._cfg.ddp.use_megatron_fsdp:
            weight += self._plain.bytes  # It is gathered in BF16.
        return State(
            weights=count / weight_shards * weight,
            gradients=count / gradient_shards * self._gradient,
            optimizer=updated * self._optimizer,
            buffers=count / weight_shards * used.both_ways if used != stored else 0,
            fp32_gradients=updated * self._fp32_gradient,
            casts=updated * self._plain.bytes if stored.is_quantized and not via_gradients else 0,
            remainders_saved=updated * self._spared,
        )

    def _muon_state(self, share: MuonShare) -> State:
        """A main weight and a momentum for each matrix that the rank owns, and the larger of the step's two phases."""
        cfg, precision, shards = self._cfg, self._cfg.mixed_precision, self._replicas[share.routed].weight_shards
        owned = share.owned_parameters / shards
        working = max(_orthogonalizing_bytes(cfg, matrix) for matrix in share.owned)
        in_buffers = cfg.comm_overlap.overlap_param_gather or precision.reuse_grad_buf_for_mxfp8_param_ag
        if owners(cfg, share.routed) > 1 and cfg.optimizer.layer_wise_param_layout == "compact" and not in_buffers:
            working = max(working, share.parameters / shards * self._plain.bytes)  # Every owner's, as they arrive.
        return State(
            optimizer=owned * FP32.bytes * (1 + precision.bf16),
            fp32_gradients=owned * self._fp32_gradient,
            casts=working,
        )

    def _gathered(self, blocks: set[Block], held: Counter[Layer]) -> float:
        """Sharded weights and gradients are whole for the layer that runs and the next; the tables' weights stay so."""

        def size(layers: Sequence[Layer], gradient: float) -> float:
            parts = chain.from_iterable(map(self._by_format, layers))
            return sum(count * (stored.both_ways + gradient) for (_, stored, *_), count in parts)

        layers = [size(block.layers, self._gradient) for block in blocks.intersection(self._spec.decoder)]
        tables = [table for table in (self._spec.embedding, self._spec.output) if table in held]
        return 2 * max(layers, default=0) + size(tables, 0)


def _orthogonalizing_bytes(cfg: ConfigContainer, matrix: Matrix) -> float:
    """The result and its two scaled copies; or the gathered parts, their join, and the result in BF16 and in FP32."""
    local, whole = matrix.outputs.local * matrix.inputs.local, math.prod(orthogonalized_shape(cfg, matrix))
    nesterov = local if cfg.get("optimizer.muon_nesterov") else 0
    return FP32.bytes * (nesterov + (3.5 if whole > local else 3) * whole)


def _optimizer_bytes(cfg: ConfigContainer) -> tuple[float, float, float]:
    """For one parameter of the optimizer's shard: `optimizer`, `fp32_gradients` and `remainders_saved`."""
    precision, optimizer = cfg.mixed_precision, cfg.optimizer
    main = _BYTES[optimizer.main_params_dtype] if precision.bf16 else 0
    on_host = cfg.get("optimizer.optimizer_offload_fraction") if cfg.get("optimizer.optimizer_cpu_offload") else 0
    is_quantized = bool(precision.fp4 or (precision.fp8 and precision.fp8_recipe != "delayed"))
    owns_weights = optimizer.use_precision_aware_optimizer and (main != 4 or not is_quantized or bool(on_host))
    has_remainders = owns_weights and main == 4 and cfg.get("optimizer.store_param_remainders")
    spared = 2 if has_remainders and not cfg.ddp.use_megatron_fsdp else 0
    moments = _BYTES[optimizer.exp_avg_dtype] + _BYTES[optimizer.exp_avg_sq_dtype]
    lasting = main - spared + (4 if optimizer.optimizer == "sgd" else moments)
    reads_bf16 = owns_weights or (cfg.ddp.use_megatron_fsdp and optimizer.use_precision_aware_optimizer)
    copied = 0 if reads_bf16 or gradient_format(cfg) == FP32 else FP32.bytes
    return lasting * (1 - on_host), copied, spared * (1 - on_host)
