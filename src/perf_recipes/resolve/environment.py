"""The environment variables that follow from the GPU, the layout and the features in use."""

import re
from collections.abc import Mapping

from perf_recipes.config import GPUS, ConfigContainer
from perf_recipes.config.container import ENV_PREFIX
from perf_recipes.config.gpus import is_rack
from perf_recipes.credentials import MASK
from perf_recipes.resolve.resolution import Resolution
from perf_recipes.tuning import precision_of

Environment = dict[str, int | str]
FREE = "NVTE_ALLOW_NONDETERMINISTIC_ALGO"
FUSED_EXPERTS = "NVTE_CUTEDSL_FUSED_GROUPED_MLP"
_OF_LIBRARIES = ("CUDA_", "CUBLAS_", "NCCL_", "NVTE_", "PYTORCH_", "TORCH_NCCL_", "MAMBA_", "CAUSAL_CONV1D_")
"""The checks look at exported variables that begin so, whether or not the config has a value for them."""


def derive_environment(resolution: Resolution, environ: Mapping[str, str]) -> None:
    """Fill in `env_vars`. From weakest to strongest: the rules, the recipe, a rule whose input changed, the shell."""
    cfg = resolution.config
    resolution._shell = {name: value for name, value in environ.items() if name.startswith(_OF_LIBRARIES)}
    before, after = environment_rules(resolution.original), environment_rules(cfg)
    inherited = before | resolution.original.env_vars
    for name in inherited | after | cfg.env_vars:
        key = ENV_PREFIX + name
        if not resolution.is_typed(key):
            cfg.set(key, inherited.get(name))
            if (reason := _reason_unused(cfg, name)) and not _reason_unused(resolution.original, name):
                resolution.adapt(key, None, reason)
            elif before.get(name) != after.get(name):
                resolution.adapt(key, after.get(name), "derived from the GPU, layout and features")
        if f"{MASK}@" in str(cfg.get(key)) and name not in environ:
            resolution.adapt(key, None, "its password was not saved; export the variable to use it")
        if name in environ and (name in cfg.env_vars or resolution.is_typed(key)):
            resolution.exported[name] = environ[name]
            if environ[name] != str(cfg.get(key)):
                resolution.adapt(key, variable_value(environ[name]), "exported in the shell")
    if (
        lacks_deterministic_experts(cfg, cfg.env_vars)
        and not cfg.get("model.deterministic_mode")
        and FREE not in environ
    ):
        resolution.adapt(ENV_PREFIX + FREE, 1, "fused gated experts have no deterministic kernel in this precision")


def lacks_deterministic_experts(cfg: ConfigContainer, env: Mapping[str, object]) -> bool:
    """Whether the variables ask Transformer Engine for fused gated experts that are deterministic, which it refuses."""
    model = cfg.model
    gated = model.use_transformer_engine_op_fuser and model.gated_linear_unit and model.moe_mlp_glu_interleave_size
    asked = (str(env.get(FREE)), str(env.get(FUSED_EXPERTS))) == ("0", "1")
    return bool(gated) and asked and precision_of(cfg) in ("fp8mx", "nvfp4")


def variable_value(text: str) -> int | str:
    """A variable's text as the config holds it: a number only if that writes back the same, unlike 010."""
    return int(text) if re.fullmatch(r"0|[1-9][0-9]{0,17}", text) else text


def _reason_unused(cfg: ConfigContainer, name: str) -> str | None:
    if cfg.target.proxy == "local" and cfg.target.backend == "portable":
        tunes_cluster = name.startswith(("NCCL_", "TORCH_", "NVTE_", "CUDA_DEVICE_MAX", "CUDNNFE_", "PYTORCH_CUDA_"))
        return "not used by a local proxy" if tunes_cluster else None
    if cfg.target.backend == "portable" and name.startswith(("NVTE_", "CUDNNFE_")):
        return "the portable backend does not use Transformer Engine"
    return None


def environment_rules(cfg: ConfigContainer) -> Environment:
    """The variables that a config calls for. One that names no GPU calls for none but determinism's."""
    env: Environment = {}
    if cfg.target.gpu is not None:
        env = _collectives(cfg) | _allocator(cfg) | _dispatcher(cfg) | _kernels(cfg)
    if cfg.get("model.deterministic_mode"):
        env |= {"NCCL_ALGO": "Ring", "CUBLAS_WORKSPACE_CONFIG": ":4096:8", FREE: 0}
    return {name: value for name, value in env.items() if not _reason_unused(cfg, name)}


def _collectives(cfg: ConfigContainer) -> Environment:
    model = cfg.model
    env: Environment = {
        "TORCH_NCCL_HIGH_PRIORITY": 1,
        "CUDA_DEVICE_MAX_CONNECTIONS": _connections(cfg),
        "NCCL_NVLS_ENABLE": int(cfg.ddp.nccl_ub),
    }
    if cfg.ddp.nccl_ub:
        env["NCCL_CTA_POLICY"] = 1
    if cfg.target.gpu:
        env.update(GPUS[cfg.target.gpu].env_vars)
    wide_and_dense = model.hidden_size >= 8192 and not model.num_moe_experts and not model.hybrid_layer_pattern
    if wide_and_dense and model.pipeline_model_parallel_size > 1:
        env["NCCL_P2P_NET_CHUNKSIZE"] = 2 * 1024 * 1024
    return env


def _connections(cfg: ConfigContainer) -> int:
    """On Hopper, one work queue is what starts a tensor- or context-parallel collective ahead of its matmul."""
    model = cfg.model
    if cfg.target.gpu is None or GPUS[cfg.target.gpu].architecture != "Hopper":
        return 32
    needs_queues = cfg.comm_overlap.overlap_moe_expert_parallel_comm or cfg.ddp.use_megatron_fsdp
    if model.tensor_model_parallel_size * model.context_parallel_size > 1 and not needs_queues:
        return 1
    return 32 if model.moe_token_dispatcher_type == "flex" or cfg.comm_overlap.overlap_moe_expert_parallel_comm else 8


def _allocator(cfg: ConfigContainer) -> Environment:
    whole_step = cfg.model.cuda_graph_impl == "full_iteration"
    env: Environment = {"TORCH_NCCL_AVOID_RECORD_STREAMS": int(not whole_step)}
    # NCCL cannot register expandable segments, and a dense model's FSDP buffers have fixed sizes that need none.
    if not cfg.ddp.nccl_ub and not (cfg.ddp.use_megatron_fsdp and not cfg.model.num_moe_experts):
        reuse = ",graph_capture_record_stream_reuse:True" if whole_step else ""
        env |= {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:True{reuse}", "NCCL_GRAPH_REGISTER": 0}
    return env


def _dispatcher(cfg: ConfigContainer) -> Environment:
    model = cfg.model
    if cfg.target.gpu is None or not model.num_moe_experts or model.moe_token_dispatcher_type != "flex":
        return {}
    if model.moe_flex_dispatcher_backend == "ncclep":
        return {"NCCL_EP_HT_EM_PULL_PUSH": 1}
    if model.moe_flex_dispatcher_backend != "hybridep":
        return {}
    gpu, ranks = GPUS[cfg.target.gpu], model.expert_model_parallel_size
    return {
        "NVLINK_DOMAIN_SIZE": gpu.nvlink_domain,
        "USE_MNNVL": int(is_rack(cfg.target.gpu)),
        # A group that spans domains is cut into equal parts: 128 ranks on racks of 72 are 64 in each.
        "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN": max(n for n in range(1, gpu.nvlink_domain + 1) if ranks % n == 0),
        "NUM_OF_TOKENS_PER_CHUNK_COMBINE_API": 128,
    }


def _kernels(cfg: ConfigContainer) -> Environment:
    model, precision = cfg.model, cfg.mixed_precision
    # Norm kernels leave some SMs free, so that the collectives that they overlap can run.
    env: Environment = {"NVTE_FWD_LAYERNORM_SM_MARGIN": 20, "NVTE_BWD_LAYERNORM_SM_MARGIN": 20}
    if precision.fp4:
        env["NVTE_USE_FAST_MATH"] = 1
        if precision.fp8_dot_product_attention:
            env |= {"NVTE_DPA_FP8_RECIPE": "MXFP8BlockScaling", "NVTE_DPA_FP8_FORMAT": "E4M3"}
    if model.fine_grained_activation_offloading:
        env["NVTE_CPU_OFFLOAD_V1"] = 1
    if model.num_moe_experts and model.use_transformer_engine_op_fuser:
        # The gated kernel sums the routers' gradients with atomics, in no fixed order.
        env[FUSED_EXPERTS] = int(not (model.gated_linear_unit and cfg.get("model.deterministic_mode")))
        if cfg.comm_overlap.overlap_moe_expert_parallel_comm and precision.fp8:
            env["CUDNNFE_CLUSTER_OVERLAP_MARGIN"] = 8
    return env
