"""The vocabulary that recipes are written in. Each helper sets one decision and whatever must go with it."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from perf_recipes.config import GPUS, ConfigContainer, data_parallel_size
from perf_recipes.config.arithmetic import is_interleaved
from perf_recipes.config.edits import for_its_caller
from perf_recipes.config.gpus import GpuName
from perf_recipes.config.layers import MEGAKERNEL, decoder_symbols
from perf_recipes.config.model import Dispatcher, GraphModule, OffloadModule, RecomputeModule
from perf_recipes.config.precisions import PRECISIONS as PRECISIONS
from perf_recipes.config.precisions import Precision as Precision
from perf_recipes.config.precisions import precision_fields
from perf_recipes.errors import ConfigError
from perf_recipes.model.precision import matmul_format

Recipe = Callable[[], ConfigContainer]
REUSING_ALLOCATOR = "expandable_segments:True,graph_capture_record_stream_reuse:True"
"""A `PYTORCH_CUDA_ALLOC_CONF` under which a graph's capture can reuse blocks that another stream has freed."""

_NAME = re.compile(rf"(\w+)_pretrain_(\d+)gpu_([a-z0-9]+)_({'|'.join(PRECISIONS)})(?:_(\w+))?")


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
        if match is None or match[3] not in GPUS:
            raise ConfigError(f"{name} must be named like llama3_8b_pretrain_8gpu_gb300_bf16_config to use @recipe.")
        return cls(match[0], match[1], int(match[2]), match[3], cast(Precision, match[4]), match[5])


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
        gathers = cfg.comm_overlap.overlap_param_gather and data_parallel_size(cfg) > 1
        cfg.ddp.align_param_gather = gathers and is_interleaved(cfg) and "M" not in decoder_symbols(cfg)
        if function.__module__.startswith(f"{__package__}."):
            cfg._inherit_all()  # with the variables that it set in place
        return cfg

    return build


def benchmark(cfg: ConfigContainer) -> ConfigContainer:
    """Turn on what every recipe uses: fused kernels, no vocabulary padding and, for MoE, even routing."""
    cfg.model.update(
        should_pad_vocab=False,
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
    if precision not in PRECISIONS:
        raise ConfigError(f"Unknown precision {precision!r}. Choose from {', '.join(PRECISIONS)}.")
    cfg.mixed_precision.update(**precision_fields(precision))


@for_its_caller
def vary(
    cfg: ConfigContainer, precision: Precision | None = None, *, batch: int | None = None, micro: int | None = None
) -> ConfigContainer:
    """Return `cfg` with another precision, global batch or microbatch size, which is all that many recipes change."""
    if precision:
        set_precision(cfg, precision)
    if batch:
        cfg.train.global_batch_size = batch
    if micro:
        cfg.train.micro_batch_size = micro
    return cfg


def gather_in_bf16(cfg: ConfigContainer) -> None:
    """Keep and gather weights in BF16, and quantize them for each step's matmuls."""
    cfg.mixed_precision.update(fp8_param_gather=False, fp4_param_gather=False, reuse_grad_buf_for_mxfp8_param_ag=False)


def last_layers_in_bf16(cfg: ConfigContainer, count: int) -> None:
    """Leave unquantized the layers nearest the loss, which suffer most from NVFP4."""
    cfg.mixed_precision.update(first_last_layers_bf16=True, num_layers_at_end_in_bf16=count)


def bf16_moments(cfg: ConfigContainer) -> None:
    """Keep Adam's two moments in BF16, which saves 4 bytes for each parameter."""
    cfg.optimizer.update(use_precision_aware_optimizer=True, exp_avg_dtype="bfloat16", exp_avg_sq_dtype="bfloat16")


def precision_of(cfg: ConfigContainer) -> str:
    """The name of the config's matmul precision: one of `PRECISIONS`, or "fp32"."""
    return matmul_format(cfg).name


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


def no_recompute(cfg: ConfigContainer) -> None:
    """Keep every activation."""
    cfg.model.update(recompute_granularity=None, recompute_modules=None)


def offload(cfg: ConfigContainer, *modules: OffloadModule) -> None:
    """Move these modules' activations to the host until the backward pass needs them."""
    cfg.model.update(fine_grained_activation_offloading=True, offload_modules=modules)


def fsdp(cfg: ConfigContainer) -> None:
    """Shard weights, gradients and optimizer state with Megatron-FSDP. No rank ever builds the whole model."""
    cfg.ddp.update(
        use_megatron_fsdp=True, data_parallel_sharding_strategy="optim_grads_params", average_in_collective=False
    )
    cfg.model.init_model_with_meta_device = True
    cfg.mixed_precision.reuse_grad_buf_for_mxfp8_param_ag = False  # That buffer is DDP's.


def dispatch(cfg: ConfigContainer, backend: Dispatcher, sms: int = 32) -> None:
    """Exchange tokens with a dedicated library, on `sms` streaming multiprocessors."""
    cfg.model.update(
        moe_token_dispatcher_type="flex",
        moe_flex_dispatcher_backend=backend,
        moe_flex_dispatcher_num_sms=sms,
        moe_use_grouped_tensor=backend == "ncclep",
    )


def all_to_all(cfg: ConfigContainer) -> None:
    """Exchange tokens with NCCL's own all-to-all."""
    cfg.model.update(
        moe_token_dispatcher_type="alltoall",
        moe_flex_dispatcher_backend=None,
        moe_flex_dispatcher_num_sms=None,
        moe_use_grouped_tensor=False,
    )


def combined_1f1b(cfg: ConfigContainer) -> None:
    """Hide each microbatch's token exchange behind another's computation, with weight gradients filling the gaps."""
    cfg.comm_overlap.update(overlap_moe_expert_parallel_comm=True, delay_wgrad_compute=True)


def fused_experts(cfg: ConfigContainer, capacity: float | None = None) -> None:
    """Run each expert MLP as one fused operation; with `capacity`, on a fixed token budget that a graph can hold."""
    cfg.model.update(
        use_transformer_engine_op_fuser=True, moe_mlp_glu_interleave_size=32, moe_expert_rank_capacity_factor=capacity
    )


def static_moe(cfg: ConfigContainer, capacity: float = 1.5) -> None:
    """Fit MoE into a full-iteration graph: a fixed token budget on each rank, fused experts, and paged activations."""
    full_iteration_graph(cfg)
    fused_experts(cfg, capacity)
    cfg.model.update(
        moe_hybridep_num_sms_preprocessing=32,
        moe_paged_stash=True,
        moe_paged_stash_buffer_size_factor_cuda=1.2,
        moe_paged_stash_buffer_size_factor_cpu=1.0,
    )


def overlap_experts_in_one_graph(cfg: ConfigContainer, capacity: float = 1.5) -> None:
    """Capture the whole step under combined 1F1B, whose token exchange goes ahead of other kernels."""
    static_moe(cfg, capacity)
    combined_1f1b(cfg)
    cfg.model.high_priority_a2a_comm_stream = True


def megakernel(cfg: ConfigContainer, *, sms: int, rows: int) -> None:
    """Dispatch, run all experts and combine in one kernel, which gives `sms` to traffic and keeps `rows` tokens."""
    options = {"fwd_num_comm_sms": sms, "bwd_num_comm_sms": sms, "minibatch_size": 4096, "macrobatch_size": rows}
    cfg.set(MEGAKERNEL, "mok")
    cfg.set(
        "model.moe_megakernel_backend_config",
        options | {"schedule_capacity_multiplier": 0.0625, "all_gather_top_experts_chunk_bytes": 2048},
    )


def deterministic(cfg: ConfigContainer) -> ConfigContainer:
    """Return `cfg` with only the kernels and collectives that give the same bits on every run."""
    cfg.model.update(deterministic_mode=True, cross_entropy_loss_fusion=False, moe_router_aux_loss_fusion=False)
    cfg.set("env_vars", {"CAUSAL_CONV1D_DETERMINISTIC": 1, "MAMBA_DETERMINISTIC": 1, "NCCL_EP_HT_EM_AG_SCAN_MODE": 1})
    return cfg


def norm_margin(cfg: ConfigContainer, sms: int) -> None:
    """Have normalization kernels leave `sms` streaming multiprocessors to collectives, and not the usual 20."""
    cfg.set("env_vars", {"NVTE_FWD_LAYERNORM_SM_MARGIN": sms, "NVTE_BWD_LAYERNORM_SM_MARGIN": sms})


def cluster_margin(cfg: ConfigContainer, margin: int = 8) -> None:
    """Have the fused expert kernels leave room for the collectives that run beside them."""
    cfg.set("env_vars.CUDNNFE_CLUSTER_OVERLAP_MARGIN", margin)


def cudnn_norms(cfg: ConfigContainer, enabled: bool = True) -> None:
    """Choose cuDNN's normalization kernels over Transformer Engine's own."""
    for direction in ("FWD", "BWD"):
        cfg.set(f"env_vars.NVTE_NORM_{direction}_USE_CUDNN", 1 if enabled else None)
