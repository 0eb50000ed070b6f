"""The differences that are meant. Each has a row of that name in docs/bridge.md, with its reason and effect on speed.

Where a recipe's own values differ, Bridge is given ours, and everything that follows from them must then be equal.
"""

import re
from collections.abc import Callable

from comparison.cases import Case
from comparison.differences import Difference
from comparison.trace import TEARDOWN
from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import is_interleaved

NO_FP8_RECIPE = "optimizer.fp8_recipe"
_DISPATCHER = """model.moe_flex_dispatcher_backend model.moe_use_grouped_tensor env_vars.NCCL_EP_HT_EM_PULL_PUSH
    env_vars.NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN env_vars.NUM_OF_TOKENS_PER_CHUNK_COMBINE_API
    env_vars.NVLINK_DOMAIN_SIZE env_vars.USE_MNNVL"""
_TUNED_FOR_RUBIN = """NCCL_EP_COMBINE_SMS NCCL_EP_DISPATCH_SMS NCCL_EP_HT_UNFUSED_SYNC NCCL_EP_PREPROCESS_NUM_SMS
    NCCL_EP_PROLOG_EPILOG_SMS NCCL_EP_SHUFFLE_SMS NVTE_ALLOW_NONDETERMINISTIC_ALGO NVTE_BWD_LAYERNORM_SM_MARGIN
    NVTE_CUDNN_MXFP8_NORM_OUTPUT_IN_INPUT_DTYPE NVTE_EP_FUSED_PREPARE_DISPATCH NVTE_EXT_MARGIN_SM
    NVTE_FWD_LAYERNORM_SM_MARGIN NVTE_MXFP8_PER_TILE_SWIZZLE TORCH_DIST_USE_NCCL2 TORCH_NCCL_AVOID_RECORD_STREAMS"""

# For each row: patterns of recipes' names, and the keys of which Bridge is given our values.
ADOPTED: dict[str, dict[str, str]] = {
    "HybridEP": {
        "deepseek_v3_pretrain_256gpu_(gb300|vrnvl72)_bf16": f"train.global_batch_size {_DISPATCHER}",
        "deepseek_v3_pretrain_4gpu_vrnvl72_.*": _DISPATCHER,
    },
    "Rubin aliases": {
        "llama3_.*vrnvl72_(fp8mx|nvfp4)": """mixed_precision.fp8_dot_product_attention mixed_precision.fp4_param_gather
            model.bias_activation_fusion model.fused_single_qkv_rope model.use_te_activation_func
            model.pipeline_model_parallel_layout env_vars.NVTE_DPA_FP8_RECIPE""",
        "deepseek_v3_pretrain_(256|64)gpu_vrnvl72_fp8mx(_proxy)?": """model.cuda_graph_warmup_steps
            model.fused_residual_rmsnorm model.mla_down_proj_fusion model.moe_combine_bwd_dtype
            model.moe_dispatch_fwd_dtype model.moe_flex_dispatcher_num_sms model.moe_router_dtype
            model.moe_router_padding_for_quantization model.moe_shared_expert_glu_interleave_size
            model.use_fused_mla_kv_rope_quant model.use_grouped_gemm_for_shared_expert optimizer.optimizer_cuda_graph
            optimizer.store_param_remainders train.manual_gc_interval """
        + " ".join(f"env_vars.{name}" for name in _TUNED_FOR_RUBIN.split()),
    },
    "Recipes that Bridge cannot start": {
        "deepseek.*partial_cg_dev": """model.virtual_pipeline_model_parallel_size model.sequence_parallel
            model.kv_channels""",
        "deepseek_v3_pretrain_64gpu_h100_(bf16|fp8cs)": """model.expert_model_parallel_size
            optimizer.optimizer_cpu_offload optimizer.optimizer_offload_fraction mixed_precision.fp8_param_gather
            optimizer.overlap_param_gather_with_optimizer_step""",
        "kimi.*fp8cs": "mixed_precision.fp8_param_gather",
        "kimi.*nvfp4": "mixed_precision.fp4_param_gather",
        "deepseek_v4_flash.*_b200_.*": "model.cuda_graph_modules",
        "llama31_8b.*": "rerun_state_machine.check_for_nan_in_loss",
        "llama31_8b.*nvfp4": "env_vars.NVTE_DPA_FP8_RECIPE",
        "llama31_8b_pretrain_512.*": """model.tensor_model_parallel_size model.context_parallel_size
            model.sequence_parallel""",
        "qwen3_30b_a3b_pretrain_16gpu_gb200_fp8mx_partial_cg_dev": "model.cuda_graph_modules model.cuda_graph_impl",
        "qwen.*deepep_dev": "model.moe_flex_dispatcher_num_sms",
    },
    "Limits of Transformer Engine 2.20": {
        "deepseek_v4_flash.*_b.00_.*": "env_vars.NVTE_ALLOW_NONDETERMINISTIC_ALGO",
        "deepseek_v3.*_(gb200|b300)_(fp8mx|fp8mx_large_scale|nvfp4)|deepseek.*(fullcg|128gpu_gb300_fp8mx_hsdp)": (
            "env_vars.NVTE_ALLOW_NONDETERMINISTIC_ALGO"
        ),
        "deepseek.*128gpu_gb300_fp8mx_hsdp": "model.recompute_modules",
        "deepseek.*deterministic": "env_vars.NVTE_CUTEDSL_FUSED_GROUPED_MLP",
        "nemotron_3_ultra_pretrain_256gpu_(gb.00|vrnvl72)_fp8mx.*": "model.moe_dispatch_fwd_dtype",
        "nemotron_3_ultra.*gb200_fp8mx_deterministic": "model.moe_combine_bwd_dtype",
    },
    "Variables": {
        "llama31_405b_pretrain_256gpu_b300.*": "env_vars.NCCL_IGNORE_CPU_AFFINITY",
        "gpt_oss_20b_pretrain_(8|72)gpu_gb.00_fp8mx": "env_vars.NVTE_CUTEDSL_FUSED_GROUPED_MLP",
        "gpt_oss_20b_pretrain_8gpu_vrnvl72_nvfp4": "env_vars.NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN",
        "deepseek_v4_flash_pretrain_128gpu_b200_fp8mx": _DISPATCHER,
        "deepseek.*_b300_fp8mx_large_scale|qwen3_30b_a3b_pretrain_64gpu_b200_bf16": _DISPATCHER,
        "llama31_8b.*nvfp4|llama3_8b_pretrain_8gpu_gb200_nvfp4": "env_vars.NVTE_DPA_FP8_FORMAT",
        "deepseek.*(256gpu_gb300_fp8mx_hsdp|fullcg)": "env_vars.CUDNNFE_CLUSTER_OVERLAP_MARGIN",
    },
    "Router's number format": {"qwen.*_dev|deepseek.*gb300_fp8mx_(fsdp|hsdp|mfsdpv2)": "model.moe_router_dtype"},
    "DeepSeek-V4 as a hybrid": {"deepseek_v4_(flash.*|pro.*bf16)": "model.is_hybrid_model"},
    "No balancing loss": {"deepseek_v4_pro.*bf16": "model.moe_router_load_balancing_type"},
    "Sizes that DeepSeek-V4 does not use": {
        "deepseek_v4_pro.*fp8mx.*": "model.kv_channels model.num_query_groups model.ffn_hidden_size"
    },
    "Learning rate": {
        "gpt_oss_20b.*": "scheduler.lr_decay_iters",
        "nemotron_3_(super|ultra).*": "scheduler.lr_wsd_decay_iters",
    },
    "Adam in BF16": {".*_bf16.*": NO_FP8_RECIPE},
}


def adopted(case: Case) -> dict[str, str]:
    """The keys of which Bridge is given our values, each with its row."""
    return {
        key: row
        for row, by_recipe in ADOPTED.items()
        for pattern, keys in by_recipe.items()
        if re.fullmatch(pattern, case.recipe)
        for key in keys.split()
    }


def _always(cfg: ConfigContainer) -> bool:
    return True


def _without_flex(cfg: ConfigContainer) -> bool:
    return cfg.model.moe_token_dispatcher_type != "flex"


# Fields that may differ, and when nothing reads them. The traces show that nothing does.
_IDLE: dict[str, Callable[[ConfigContainer], bool]] = {
    r"model\.(masked_softmax_fusion|persist_layer_norm|moe_pad_experts_for_cuda_graph_inference)": _always,
    r"model\.moe_(hybridep|deepep)_num_sms|optimizer\.main_grads_dtype": _always,
    r"ddp\.((expert_)?data_parallel_sharding_strategy|fsdp_double_buffer)": lambda cfg: not cfg.ddp.use_megatron_fsdp,
    r"(ddp|optimizer)\.reuse_grad_buf_for_mxfp8_param_ag": lambda cfg: cfg.ddp.use_megatron_fsdp,
    r"ddp\.megatron_fsdp_cuda_graph_mode": lambda cfg: cfg.get("ddp.megatron_fsdp_version") == 2,
    r"model\.(batch|overlap)_p2p_comm": lambda cfg: cfg.model.pipeline_model_parallel_size == 1,
    r"ddp\.align_param_gather|model\.param_sync_func": lambda cfg: not is_interleaved(cfg),
    r"ddp\.align_param_gather": lambda cfg: not cfg.comm_overlap.overlap_param_gather,
    r"model\.wgrad_deferral_limit": lambda cfg: not cfg.get("model.defer_embedding_wgrad_compute"),
    r"model\.cpu_offloading_num_layers": lambda cfg: not cfg.model.cpu_offloading,
    r"optimizer\.optimizer_offload_fraction": lambda cfg: not cfg.get("optimizer.optimizer_cpu_offload"),
    r"model\.pipeline_model_parallel_layout": lambda cfg: cfg.model.hybrid_layer_pattern is not None,
    r"model\.moe_hybridep_routing_map_mode": lambda cfg: bool(cfg.get("model.moe_megakernel_backend")),
    r"model\.recompute_modules": lambda cfg: cfg.model.recompute_granularity != "selective",
    r"model\.tp_comm_bootstrap_backend": lambda cfg: not cfg.comm_overlap.tp_comm_overlap,
    r"model\.moe_flex_dispatcher_(backend|num_sms)": _without_flex,
}
_UNSET = {"None", "False", "0", "[]"}
_SPELT_TWO_WAYS = ("model.offload_modules", "model.mtp_num_layers", "ddp.delay_wgrad_compute")

# For each row: what it covers of the things that only Bridge has, and of the calls that it makes more often.
_ONLY_BRIDGES = {
    "Logging": r"group\.gloo\..*",
    "Start-up": r"start-up: op .* in megatron\.core\.fusions\..*",
}
_MORE_OF_BRIDGES = {
    "Logging": r".*: op zero_.* in .*\.MoEMetricsTracker\.clear"
    r"|.* in .*\.DSAIndexerLossLoggingHelper\.(reduce|track|clean)_\w+",
    "Megatron-FSDP 2": r".*: wait for stream.* in .*\.megatron_fsdp\.experimental\..*",
    "Loss scales": r".*: op .*(float32<1>|\[\[1\]\]).* in .*\."
    r"(set_loss_scale|_set_mtp_loss_scale|_compute_loss_scale|scale_loss)",
}
_ROUTER_BIAS = r"start-up: op _to_copy.* in .*\._maintain_float32_expert_bias"

ROWS = {*ADOPTED, *_ONLY_BRIDGES, *_MORE_OF_BRIDGES, "Idle settings", "Teardown"}


def row_of(case: Case, difference: Difference) -> str | None:
    """The row that explains a difference between the traces, if one does."""
    subject, ours, bridge = difference
    if any(re.fullmatch(pattern, subject) and idle(case.cfg) for pattern, idle in _IDLE.items()):
        return "Idle settings"
    if subject in _SPELT_TWO_WAYS and {ours, bridge} <= _UNSET:
        return "Idle settings"
    if subject in ("model.timers", "optimizer.timers") and ours == "None":
        return "Logging"
    if subject.startswith(TEARDOWN) and "host wait for GPU" in str(difference):
        return "Teardown"
    if re.fullmatch(_ROUTER_BIAS, subject):
        return "Start-up"
    for row, calls in _MORE_OF_BRIDGES.items():
        if re.fullmatch(calls, subject) and int((ours or "0").split()[0]) < int((bridge or "0").split()[0]):
            return row
    return next((row for row, only in _ONLY_BRIDGES.items() if ours is None and re.fullmatch(only, subject)), None)
