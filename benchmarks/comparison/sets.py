"""Sets of recipes, by name."""

from collections.abc import Callable, Iterable, Iterator

from perf_recipes.catalog import list_recipes
from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import is_interleaved, weight_shards
from perf_recipes.config.layers import has_compressed_attention

_FOUR, _THREE = ("bf16", "fp8cs", "fp8mx", "nvfp4"), ("bf16", "fp8mx", "nvfp4")
DOCUMENTED = [
    *(f"llama3_8b_pretrain_8gpu_vrnvl72_{precision}" for precision in _FOUR),
    *(f"llama3_70b_pretrain_64gpu_vrnvl72_{precision}" for precision in _THREE),
    *(f"nemotronh_56b_pretrain_{end}" for end in ("64gpu_b200_fp8cs", "256gpu_b200_bf16", "256gpu_b200_fp8cs")),
    *(f"nemotron_3_super_pretrain_64gpu_b200_{precision}" for precision in _THREE),
    *(
        f"nemotron_3_{model}_pretrain_8gpu_b200_{precision}"
        for model in ("nano", "5_lightning")
        for precision in _THREE
    ),
    *(f"deepseek_v3_pretrain_{gpus}gpu_vrnvl72_{precision}_proxy" for gpus in (4, 64) for precision in _THREE[1:]),
    *(f"deepseek_v3_pretrain_{gpus}gpu_vrnvl72_{precision}" for gpus in (128, 256) for precision in _FOUR),
]
"""Those that NVIDIA's documentation of its performance recipes names."""

COVERING = [
    "deepseek_v3_pretrain_256gpu_gb300_bf16",
    "deepseek_v3_pretrain_256gpu_gb200_nvfp4",
    "deepseek_v3_pretrain_256gpu_gb300_fp8mx_hsdp",
    "deepseek_v3_pretrain_64gpu_gb300_fp8mx_mfsdpv2",
    "deepseek_v4_pro_pretrain_64gpu_gb300_fp8mx_proxy",
    "gpt_oss_20b_pretrain_8gpu_b300_nvfp4",
    "kimi_k2_pretrain_256gpu_gb300_fp8mx",
    "llama31_8b_pretrain_512gpu_gb200_fp8cs",
    "nemotron_3_ultra_pretrain_256gpu_gb200_fp8mx",
    "qwen3_235b_a22b_pretrain_128gpu_b200_fp8mx_deepep_dev",
    "qwen3_235b_a22b_pretrain_64gpu_b200_fp8cs",
    "qwen3_30b_a3b_pretrain_16gpu_h100_fp8ds",
    "qwen3_30b_a3b_pretrain_32gpu_h100_fp8sc_dev",
    "qwen3_next_80b_a3b_pretrain_64gpu_gb300_fp8mx",
]
"""Between them they have every one of the catalogue's `traits`."""


def traits(cfg: ConfigContainer) -> Iterator[str]:
    """Its family, precision, dispatcher, and kinds of graph and of sharding."""
    model, precision = cfg.model, cfg.mixed_precision
    yield f"family {cfg.target.recipe.partition('_')[0].rstrip('h0123456789')}"
    yield f"precision {'nvfp4' if precision.fp4 else precision.fp8_recipe if precision.fp8 else 'bf16'}"
    if model.num_moe_experts:
        flex = model.moe_token_dispatcher_type == "flex"
        yield f"dispatcher {model.moe_flex_dispatcher_backend if flex else model.moe_token_dispatcher_type}"
    yield f"graph {model.cuda_graph_impl}"
    features = {
        "optimizer graph": cfg.get("optimizer.optimizer_cuda_graph"),
        "gated delta net": model.linear_attention_freq,
        "compressed attention": has_compressed_attention(cfg),
        "expert megakernel": cfg.get("model.moe_megakernel_backend"),
        "tensor parallel": model.tensor_model_parallel_size > 1,
        "context parallel": model.context_parallel_size > 1,
        "expert parallel": model.expert_model_parallel_size > 1,
        "plain pipeline": model.pipeline_model_parallel_size > 1 and not is_interleaved(cfg),
        "interleaved pipeline": is_interleaved(cfg),
        "weight shards": weight_shards(cfg) > 1,
        "distributed optimizer": not cfg.ddp.use_megatron_fsdp,
        f"FSDP {cfg.get('ddp.megatron_fsdp_version')}": cfg.ddp.use_megatron_fsdp,
        "hybrid sharding": cfg.get("ddp.num_distributed_optimizer_instances") > 1,
    }
    yield from (name for name, present in features.items() if present)


SETS: dict[str, Callable[[], Iterable[str]]] = {
    "all": lambda: (recipe.name for recipe in list_recipes()),
    "documented": lambda: DOCUMENTED,
    "covering": lambda: COVERING,
}
