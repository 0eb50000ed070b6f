"""The vocabulary that recipes are written in. Each helper sets one decision and whatever must go with it."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, cast, get_args

from perf_recipes.config import GPUS, ConfigContainer, data_parallel_size
from perf_recipes.config.arithmetic import is_interleaved
from perf_recipes.config.gpus import GpuName
from perf_recipes.config.model import Dispatcher, GraphModule, RecomputeModule
from perf_recipes.errors import ConfigError

Precision = Literal["bf16", "fp8cs", "fp8mx", "fp8sc", "nvfp4"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
Recipe = Callable[[], ConfigContainer]

_NAME = re.compile(rf"(\w+)_pretrain_(\d+)gpu_({'|'.join(GPUS)})_({'|'.join(PRECISIONS)})(?:_(\w+))?")


@dataclass(frozen=True, slots=True)
class RecipeName:
    """The parts of `MODEL_pretrain_Ngpu_GPU_PRECISION[_VARIANT]`."""

    name: str
    model: str
    num_gpus: int
    gpu: GpuName
    precision: Precision
    variant: str | None

    @classmethod
    def parse(cls, name: str) -> "RecipeName":
        """Split a recipe's name, with or without `_config`."""
        match = _NAME.fullmatch(name.removesuffix("_config"))
        if match is None:
            raise ConfigError(f"{name} must be named like llama3_8b_pretrain_8gpu_gb300_bf16_config to use @recipe.")
        return cls(match[0], match[1], int(match[2]), cast(GpuName, match[3]), cast(Precision, match[4]), match[5])


def recipe(function: Recipe) -> Recipe:
    """Give the returned config the target that the function's name states, so that the two cannot disagree."""
    name = RecipeName.parse(function.__name__)

    @functools.wraps(function)
    def build() -> ConfigContainer:
        cfg = function()
        cfg.target.update(
            recipe=name.name,
            gpu=name.gpu,
            num_gpus=name.num_gpus,
            gpus_per_node=GPUS[name.gpu].gpus_per_node,
            proxy="cluster" if "proxy" in (name.variant or "") else None,
        )
        cfg.ddp.align_param_gather = is_interleaved(cfg) and data_parallel_size(cfg) > 1
        return cfg

    return build


def benchmark(cfg: ConfigContainer) -> ConfigContainer:
    """Turn on the fused kernels that every recipe uses and, for MoE, the even routing of a trained router."""
    cfg.model.update(
        masked_softmax_fusion=True,
        persist_layer_norm=True,
        gradient_accumulation_fusion=True,
        cross_entropy_loss_fusion=True,
        cross_entropy_fusion_impl="te",
    )
    if cfg.model.num_moe_experts:
        cfg.model.update(moe_permute_fusion=True, moe_router_force_load_balancing=True)
    return cfg


def parallelize(
    cfg: ConfigContainer, *, tp: int = 1, pp: int = 1, vp: int | None = None, cp: int = 1, ep: int = 1
) -> None:
    """Replace the whole parallel layout: tensor, pipeline, virtual pipeline, context and expert sizes."""
    cfg.model.update(
        tensor_model_parallel_size=tp,
        sequence_parallel=tp > 1,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=vp,
        context_parallel_size=cp,
        expert_model_parallel_size=ep,
    )
    # Only the interleaved schedule can overlap its sends and receives; the plain one batches them.
    cfg.model.update(overlap_p2p_comm=is_interleaved(cfg), batch_p2p_comm=pp > 1 and not is_interleaved(cfg))
    if pp == 1:
        cfg.model.pipeline_model_parallel_layout = None


def set_precision(cfg: ConfigContainer, precision: Precision) -> None:
    """Replace the matmul precision. Quantized weights are also kept and gathered in their quantized form."""
    # Current scaling gives gradients E5M2's range; the block formats get range from their scales and keep E4M3.
    fp8 = {"fp8cs": "hybrid", "fp8mx": "e4m3", "fp8sc": "hybrid"}.get(precision)
    edge_layers = int(precision == "fp8cs")  # They count once first_last_layers_bf16 is turned on.
    cfg.mixed_precision.update(
        fp8=fp8,
        fp8_recipe={"fp8mx": "mxfp8", "fp8sc": "blockwise"}.get(precision, "tensorwise"),
        fp8_param_gather=fp8 is not None,
        reuse_grad_buf_for_mxfp8_param_ag=precision == "fp8mx",
        fp4="e2m1" if precision == "nvfp4" else None,
        fp4_param_gather=precision == "nvfp4",
        num_layers_at_start_in_bf16=edge_layers,
        num_layers_at_end_in_bf16=edge_layers,
    )


def precision_of(cfg: ConfigContainer) -> str:
    """The name of the config's matmul precision: one of `PRECISIONS`, "fp8ds" (delayed scaling) or "fp32"."""
    precision = cfg.mixed_precision
    if precision.fp4:
        return "nvfp4"
    if precision.fp8:
        return {"tensorwise": "fp8cs", "mxfp8": "fp8mx", "blockwise": "fp8sc", "delayed": "fp8ds"}[precision.fp8_recipe]
    return "bf16" if precision.bf16 else "fp32"


def layer_graphs(cfg: ConfigContainer, *modules: GraphModule) -> None:
    """Capture these parts of each layer in CUDA graphs. Dropless experts have no fixed shape, and stay outside."""
    cfg.model.update(cuda_graph_impl="transformer_engine", cuda_graph_modules=modules, use_te_rng_tracker=True)


def full_iteration_graph(cfg: ConfigContainer) -> None:
    """Capture all of a step's forward and backward passes in one CUDA graph."""
    cfg.model.update(cuda_graph_impl="full_iteration", cuda_graph_modules=[], use_te_rng_tracker=True)


def no_graphs(cfg: ConfigContainer) -> None:
    """Launch every kernel from Python."""
    cfg.model.update(cuda_graph_impl="none", cuda_graph_modules=[], use_te_rng_tracker=False)


def recompute(cfg: ConfigContainer, *modules: RecomputeModule) -> None:
    """Redo these modules in the backward pass instead of keeping their activations."""
    cfg.model.update(recompute_granularity="selective", recompute_modules=modules)


def dispatch(cfg: ConfigContainer, backend: Dispatcher, sms: int = 32) -> None:
    """Exchange tokens with a dedicated library, on `sms` streaming multiprocessors."""
    cfg.model.update(
        moe_token_dispatcher_type="flex",
        moe_flex_dispatcher_backend=backend,
        moe_flex_dispatcher_num_sms=sms,
        moe_use_grouped_tensor=backend == "ncclep",
    )


def static_moe(cfg: ConfigContainer, capacity: float = 1.5) -> None:
    """Fit MoE into a full-iteration graph: a fixed token budget on each rank, fused experts, and paged activations."""
    full_iteration_graph(cfg)
    cfg.model.update(
        moe_expert_rank_capacity_factor=capacity,
        use_transformer_engine_op_fuser=True,
        moe_mlp_glu_interleave_size=32,
        moe_hybridep_num_sms_preprocessing=32,
        moe_paged_stash=True,
        moe_paged_stash_buffer_size_factor_cuda=1.2,
        moe_paged_stash_buffer_size_factor_cpu=1.0,
    )


def cudnn_norms(cfg: ConfigContainer, enabled: bool = True) -> None:
    """Choose cuDNN's normalization kernels over Transformer Engine's own."""
    for direction in ("FWD", "BWD"):
        cfg.set(f"env_vars.NVTE_NORM_{direction}_USE_CUDNN", 1 if enabled else None)
