"""What each feature of the NVIDIA backend needs of the GPU and of the installed libraries.

One table serves `check`, which knows the recipe's GPU, and start-up and rehearsal, which know the libraries too.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import weight_shards
from perf_recipes.config.layers import MEGAKERNEL, has_compressed_attention, layer_symbols
from perf_recipes.config.optimizers import uses_muon

ENGINE = "transformer-engine"
DEEP_EP, DEEP_EP_2, HYBRID_EP = "DeepEP", "DeepEP 2 (ElasticBuffer)", "DeepEP with HybridEP (HybridEPBuffer)"
APEX = "Apex (fused_weight_gradient_mlp_cuda)"
CUDNN_FRONTEND, CUTLASS_DSL = "nvidia-cudnn-frontend", "nvidia-cutlass-dsl"
MAMBA, CONVOLUTION = "mamba-ssm", "causal-conv1d"
NCCL, LIGER, FLA = "NCCL", "liger-kernel", "fla-core"
EMERGING_OPTIMIZERS = "emerging-optimizers"
FLASH_MLA, HADAMARD, KITTENS = "FlashMLA", "fast-hadamard-transform", "Mixture-of-Kittens"
MODULES = {APEX: "fused_weight_gradient_mlp_cuda", FLASH_MLA: "flash_mla", KITTENS: "mok"}
"""Libraries that are built from source, and so are looked for by a module."""
LIBRARIES = (
    EMERGING_OPTIMIZERS,
    ENGINE,
    NCCL,
    DEEP_EP,
    DEEP_EP_2,
    HYBRID_EP,
    APEX,
    CUDNN_FRONTEND,
    CUTLASS_DSL,
    MAMBA,
    CONVOLUTION,
    LIGER,
    FLA,
    FLASH_MLA,
    HADAMARD,
    KITTENS,
)

AMPERE, ADA, HOPPER, BLACKWELL = (8, 0), (8, 9), (9, 0), (10, 0)
GENERATIONS = {AMPERE: "Ampere", ADA: "Ada", HOPPER: "Hopper", BLACKWELL: "Blackwell"}

_PORTABLE = "--backend portable"
_DISPATCHER = "model.moe_flex_dispatcher_backend"
_FOR_NCCL_EP = {ENGINE: "2.18", NCCL: "2.30.4"}
_EAGER_MOE = "model.moe_expert_rank_capacity_factor=null model.moe_paged_stash=false model.cuda_graph_impl=none"


@dataclass(frozen=True, slots=True)
class Need:
    """One feature that a config uses.

    Attributes:
        feature: Its name in a sentence.
        key: The setting that asks for it.
        without: Flags or overrides that do without it.
        libraries: The least version of each library that it needs; "" for any.
        capability: The least CUDA compute capability.
    """

    feature: str
    key: str
    without: str
    libraries: dict[str, str] = field(default_factory=dict)
    capability: tuple[int, int] = AMPERE


def needs(cfg: ConfigContainer) -> Iterator[Need]:
    """What the config needs on the NVIDIA backend."""
    yield Need("The NVIDIA backend", "target.backend", _PORTABLE, {ENGINE: "2.12"})
    if cfg.model.gradient_accumulation_fusion:  # the LM head is Megatron-Core's own layer
        key = "model.gradient_accumulation_fusion"
        yield Need("Fused gradient accumulation", key, f"{key}=false", {APEX: ""})
    if cfg.ddp.use_megatron_fsdp and cfg.get("ddp.megatron_fsdp_version") == 2:
        yield Need("Megatron-FSDP 2", "ddp.megatron_fsdp_version", "ddp.megatron_fsdp_version=1", {ENGINE: "2.18"})
    if weight_shards(cfg) > 1:
        key = "model.tensor_parallel_num_weight_shards"
        yield Need("Sharding weights beyond tensor parallelism", key, f"{key}=null", {ENGINE: "2.19"})
    for key in ("model.cross_entropy_fusion_impl", "model.rmsnorm_impl"):
        if cfg.get(key) == "liger":
            yield Need("A Liger kernel", key, f"{key}=te", {LIGER: ""})
    yield from muon(cfg)
    yield from unsafe_kernels(cfg)
    yield from _precision(cfg)
    layers = layer_symbols(cfg)
    if "E" in layers:
        yield from _experts(cfg)
    if "G" in layers:  # flash-linear-attention's kernels, whichever one runs the rule
        yield Need("The gated delta net", "model.experimental_attention_variant", _PORTABLE, {FLA: ""})
        if cfg.get(key := "model.gdn_kernel_backend") == "transformer_engine":
            libraries = {ENGINE: "2.20", CUDNN_FRONTEND: "", CUTLASS_DSL: ""}
            yield Need("cuDNN's delta rule", key, f"{key}=fla", libraries)
    if "M" in layers:
        yield from _mamba(cfg)
    if has_compressed_attention(cfg) and cfg.get(key := "model.dsa_kernel_backend") != "none":
        yield Need(
            "Fused sparse attention",
            key,
            f"{key}=none",
            dict.fromkeys((FLASH_MLA, CUDNN_FRONTEND, CUTLASS_DSL), ""),
            HOPPER,
        )
    if "C" in layers and not cfg.get("model.csa_dense_mode"):
        yield Need("Compressed attention's indexer", "model.hybrid_layer_pattern", _PORTABLE, {HADAMARD: ""})


def muon(cfg: ConfigContainer) -> Iterator[Need]:
    """These hold on the portable backend too."""
    if uses_muon(cfg):
        yield Need("Muon", "optimizer.optimizer", "optimizer.optimizer=adam", {EMERGING_OPTIMIZERS: "0.3"})
        if cfg.get(key := "optimizer.muon_use_syrk"):
            yield Need("Muon's SYRK kernel", key, f"{key}=false", {EMERGING_OPTIMIZERS: "0.4"})


def unsafe_kernels(cfg: ConfigContainer) -> Iterator[Need]:
    """Those that older versions run, and that only a benchmark should use there. Megatron-LM refuses them."""
    key, learns = "model.cross_entropy_fusion_impl", cfg.target.mode == "pretrain" or cfg.dataset.kind != "mock"
    if learns and cfg.model.cross_entropy_loss_fusion and cfg.get(key) == "te":
        yield Need("Stable training with Transformer Engine's cross entropy", key, f"{key}=native", {ENGINE: "2.19"})


def _precision(cfg: ConfigContainer) -> Iterator[Need]:
    precision, recipe = cfg.mixed_precision, "mixed_precision.fp8_recipe"
    if precision.fp4:
        yield Need("NVFP4", "mixed_precision.fp4", "mixed_precision.fp4=null", capability=BLACKWELL)
        if cfg.get(key := "mixed_precision.fp4_param_gather"):
            yield Need("Keeping weights in NVFP4", key, f"{key}=false", {ENGINE: "2.14"})
    elif precision.fp8 and precision.fp8_recipe == "mxfp8":
        yield Need("MXFP8", recipe, "mixed_precision.fp8=null", capability=BLACKWELL)
    elif precision.fp8 and precision.fp8_recipe == "blockwise":
        yield Need("FP8 block scaling", recipe, "mixed_precision.fp8=null", capability=HOPPER)
    elif precision.fp8:
        yield Need("FP8", "mixed_precision.fp8", "mixed_precision.fp8=null", capability=ADA)
    else:
        return
    if "mxfp8" in (cfg.model.quant_recipe or {}).values():
        yield Need("MXFP8 in some modules", "model.quant_recipe", "model.quant_recipe=null", capability=BLACKWELL)
    if precision.fp8_dot_product_attention:
        key, scaled_by_block = (
            "mixed_precision.fp8_dot_product_attention",
            precision.fp4 or precision.fp8_recipe == "mxfp8",
        )
        least = HOPPER if precision.fp8_recipe == "delayed" and not precision.fp4 else BLACKWELL  # cuDNN's kernels
        yield Need("FP8 attention", key, f"{key}=false", {ENGINE: "2.15"} if scaled_by_block else {}, least)


def _experts(cfg: ConfigContainer) -> Iterator[Need]:
    model = cfg.model
    if cfg.get(MEGAKERNEL):  # It takes the dispatcher's place.
        yield Need("The expert megakernel", MEGAKERNEL, f"{MEGAKERNEL}=null", {KITTENS: ""}, BLACKWELL)
        return
    static = model.moe_expert_rank_capacity_factor is not None
    if model.moe_token_dispatcher_type == "flex":
        all_to_all = f"{_DISPATCHER}=null" + (f" {_EAGER_MOE}" if static else "")
        yield {
            "deepep": Need("DeepEP dispatch", _DISPATCHER, all_to_all, {DEEP_EP: ""}, HOPPER),
            "deepepv2": Need("DeepEP 2 dispatch", _DISPATCHER, all_to_all, {DEEP_EP_2: ""}, HOPPER),
            "hybridep": Need("HybridEP dispatch", _DISPATCHER, all_to_all, {HYBRID_EP: ""}, HOPPER),
            "ncclep": Need("NCCL EP dispatch", _DISPATCHER, f"{_DISPATCHER}=hybridep", _FOR_NCCL_EP, HOPPER),
        }[model.moe_flex_dispatcher_backend or "deepep"]
    if static and model.moe_flex_dispatcher_backend == "ncclep" and cfg.mixed_precision.fp8:
        yield Need("NCCL EP on a fixed token budget in FP8", _DISPATCHER, f"{_DISPATCHER}=hybridep", {}, BLACKWELL)
    if model.use_transformer_engine_op_fuser:
        key = "model.use_transformer_engine_op_fuser"
        without = f"{key}=false model.moe_mlp_glu_interleave_size=null" + (f" {_EAGER_MOE}" if static else "")
        yield Need("The fused expert MLP", key, without, {ENGINE: "2.14"})
        offloaded = model.fine_grained_activation_offloading and "fused_group_mlp" in (model.offload_modules or [])
        if offloaded and cfg.get(payload := "model.moe_dispatch_fwd_dtype") == "mxfp8":
            # Until then its grouped tensor refuses the view that autograd takes of it.
            yield Need("Offloading tokens dispatched in MXFP8", payload, f"{payload}=bf16", {ENGINE: "2.21"})
        is_quantized = cfg.mixed_precision.fp8 or cfg.mixed_precision.fp4
        some_bf16 = not is_quantized or cfg.mixed_precision.first_last_layers_bf16
        if some_bf16 and model.recompute_granularity == "selective" and "moe_act" in (model.recompute_modules or []):
            yield Need("The fused expert MLP with moe_act recompute in BF16 layers", key, without, {ENGINE: "2.20"})
        elif cfg.mixed_precision.fp4 and (static or cfg.mixed_precision.fp4_param_gather):
            # Until then it reads token counts on the host, and gives some weights an activation's quantizer.
            yield Need("The fused expert MLP in NVFP4", key, without, {ENGINE: "2.17"})
        elif model.activation_func == "squared_relu":
            yield Need("The fused expert MLP with squared ReLU", key, without, {ENGINE: "2.17"})
        if is_quantized:
            yield Need("The fused expert MLP's kernels", key, without, {CUDNN_FRONTEND: "", CUTLASS_DSL: ""})


def _mamba(cfg: ConfigContainer) -> Iterator[Need]:
    yield Need("The Mamba layer", "model.hybrid_layer_pattern", _PORTABLE, {MAMBA: "", CONVOLUTION: ""})
    if cfg.get(key := "model.mamba_kernel_backend") == "cudnn":
        libraries = {CUDNN_FRONTEND: "1.33.0", CUTLASS_DSL: ""}
        yield Need("cuDNN's Mamba scan", key, f"{key}=triton", libraries, BLACKWELL)
