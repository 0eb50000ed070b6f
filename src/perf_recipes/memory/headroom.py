"""What a GPU needs beyond its live tensors. `docs/memory.md` gives the runs behind each constant."""

from typing import NamedTuple

from perf_recipes.memory.state import GIB
from perf_recipes.model.parallel import replicas
from perf_recipes.model.spec import ModelSpec

_FRAGMENTATION = 0.075
"""What PyTorch's allocator holds unused, as a share of the live tensors."""
_DEFERRED_SHARE, _DEFERRED_WORKSPACES = 0.11, 1.7
"""A block that another stream has used is freed only when the GPU gets there. Where the host runs ahead of experts on
several streams, the allocator holds this share of the live tensors more, and so many copies of a stage's workspace."""
_IMBALANCE, _IMBALANCE_DOUBT = 0.07, 0.3
"""For each unit of `Layer.load_spread`: the share of its live tensors that the busiest rank holds more, and the share
of the passes' tensors that it may hold besides."""
_CONTEXT, _COMMUNICATORS = 3 * GIB, 1.1 * GIB
"""CUDA's context, its libraries and NCCL's groups of all ranks; and NCCL's buffers for each kind of parallelism."""
_POOL_DOUBT, _SEGMENT_DOUBT = 0.15, 0.4


class Peak(NamedTuple):
    """Bytes of one rank's live tensors, and some of their parts."""

    allocated: float
    passes: float
    """What the forward and backward passes allocate and free."""
    workspace: float
    pool: float
    """What CUDA graphs hold."""
    logits: float
    remainders_saved: float


class Headroom:
    """In bytes, for any rank of one config."""

    def __init__(self, spec: ModelSpec) -> None:
        cfg, model = self._cfg, self._model = spec.cfg, spec.cfg.model
        is_static = model.moe_expert_rank_capacity_factor or cfg.get("model.moe_pad_expert_input_to_capacity")
        self._runs_ahead = cfg.comm_overlap.overlap_moe_expert_parallel_comm
        self._runs_ahead |= bool(is_static) and model.moe_token_dispatcher_type == "flex"
        self._spread = 0 if is_static else spec.load_spread()
        self.imbalance = 1 + _IMBALANCE * min(self._spread, 1)  # No measured run has a larger spread.
        """The live tensors of the busiest rank, over those of even routing."""
        self._is_modelled = not spec.unmodelled()
        sizes = [model.tensor_model_parallel_size, model.context_parallel_size, model.pipeline_model_parallel_size]
        sizes.append(replicas(cfg, routed=False).ranks)
        if model.expert_model_parallel_size > 1:
            sizes += [model.expert_model_parallel_size, replicas(cfg, routed=True).ranks]
        buffers = [size for layer in spec.layers for lifetime, size, _ in layer.allocations if lifetime == "library"]
        self.overhead = _CONTEXT + _COMMUNICATORS * sum(size > 1 for size in sizes) + max(buffers, default=0)
        """What lies outside the allocator."""

    def reserved(self, peak: Peak) -> float:
        """What the allocator holds. It has room for FP32 main weights: no run has confirmed what remainders save."""
        deferred = _DEFERRED_SHARE * peak.allocated + _DEFERRED_WORKSPACES * peak.workspace if self._runs_ahead else 0
        return (peak.allocated + peak.remainders_saved) * (1 + _FRAGMENTATION) + deferred

    def margins(self, peak: Peak) -> dict[str, float]:
        """What a run may need besides, by causes that the config does not settle."""
        model, allocator = self._model, str(self._cfg.env_vars.get("PYTORCH_CUDA_ALLOC_CONF"))
        has_te_loss = model.cross_entropy_loss_fusion and model.cross_entropy_fusion_impl == "te"
        fragments = model.num_moe_experts and "expandable_segments:True" not in allocator
        return {
            "uneven routing": _IMBALANCE_DOUBT * self._spread * peak.passes,
            "larger CUDA graph memory pools in other library versions": 0
            if self._runs_ahead
            else _POOL_DOUBT * peak.pool,
            "the FP32 logits of Transformer Engine 2.18 and 2.19": 2 * peak.logits if has_te_loss else 0,
            "fragmentation without expandable segments": _SEGMENT_DOUBT * peak.passes if fragments else 0,
            "settings that are not modelled": 0 if self._is_modelled else peak.allocated,  # Nothing bounds them.
        }
