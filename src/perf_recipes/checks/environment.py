"""Variables that contradict the config. Derived values never do, so these catch what was exported or set."""

from collections.abc import Iterator

from perf_recipes.config import GPUS, ConfigContainer, expert_tensor_parallel_size
from perf_recipes.config.arithmetic import EP, TP, weight_shards
from perf_recipes.config.container import ENV_PREFIX
from perf_recipes.findings import Problem, Rule, setting
from perf_recipes.resolve import Resolution
from perf_recipes.resolve.environment import FREE, FUSED_EXPERTS, lacks_deterministic_experts
from perf_recipes.tuning import precision_of

HYBRIDEP_RANKS = Rule("hybridep-ranks", "policy")
FSDP_CONNECTIONS = Rule("fsdp-connections", "policy")
GRAPH_REGISTRATION = Rule("graph-registration", "policy")
OFFLOAD_ENVIRONMENT = Rule("offload-environment", "policy")
ATTENTION_ENVIRONMENT = Rule("attention-environment", "impossible")
DETERMINISTIC_ENVIRONMENT = Rule("deterministic-environment", "impossible")
DETERMINISTIC_LIBRARIES = Rule("deterministic-libraries", "policy")
DETERMINISTIC_EXPERTS = Rule("deterministic-experts", "impossible")
HOPPER_CONNECTIONS = Rule("hopper-connections", "policy")
SLOW_ENVIRONMENT = Rule("slow-environment", "policy")

_RANKS = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_REGISTER = "NCCL_GRAPH_REGISTER"
_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
_MODE, _COMBINED = "model.deterministic_mode", "comm_overlap.overlap_moe_expert_parallel_comm"
_FIX = "Unset the variable, and the right value is derived."
_DETERMINISTIC_VALUES = {
    "NCCL_ALGO": ("Ring", "CollnetDirect", "CollnetChain", "NVLS", "^NVLS", ""),
    "CUBLAS_WORKSPACE_CONFIG": (":4096:8", ":16:8"),
    "NCCL_EP_HT_EM_AG_SCAN_MODE": ("1",),
    "MAMBA_DETERMINISTIC": ("1", ""),
    "CAUSAL_CONV1D_DETERMINISTIC": ("1", ""),
}
"""What Megatron-LM's entry point accepts in deterministic mode."""


def problems(resolution: Resolution) -> Iterator[Problem]:
    """Values left over from a job with another layout, or from debugging."""
    cfg = resolution.config
    model, env = cfg.model, resolution._shell | {name: str(value) for name, value in cfg.env_vars.items()}
    if model.moe_flex_dispatcher_backend == "hybridep" and _RANKS in env:
        ranks, group = env[_RANKS], model.expert_model_parallel_size * expert_tensor_parallel_size(cfg)
        if not ranks.isdecimal() or int(ranks) == 0 or group % int(ranks):
            message = f"{_RANKS}={ranks} does not divide the {group} ranks that exchange tokens ({setting(cfg, EP)})."
            yield HYBRIDEP_RANKS.error((ENV_PREFIX + _RANKS, EP), f"{message} {_FIX}")
    expandable = "expandable_segments:True" in env.get(_ALLOCATOR, "")
    if model.cuda_graph_impl != "none" and expandable and env.get(_REGISTER) != "0":
        yield GRAPH_REGISTRATION.error(
            (ENV_PREFIX + _REGISTER, ENV_PREFIX + _ALLOCATOR, "model.cuda_graph_impl"),
            f"NCCL cannot register the expandable segments of {_ALLOCATOR} in a CUDA graph. Set {_REGISTER}=0.",
            {ENV_PREFIX + _REGISTER: 0},
        )
    if cfg.target.backend != "portable":
        for group_of_rules in (_engine, _determinism, _connections, _slowing):
            yield from group_of_rules(cfg, env)


def _engine(cfg: ConfigContainer, env: dict[str, str]) -> Iterator[Problem]:
    for rule, key, name, wanted in (
        (DETERMINISTIC_ENVIRONMENT, _MODE, FREE, "0"),
        (OFFLOAD_ENVIRONMENT, "model.fine_grained_activation_offloading", "NVTE_CPU_OFFLOAD_V1", "1"),
    ):
        if cfg.get(key) and cfg.target.gpu and env.get(name) != wanted:
            message = f"{setting(cfg, key)} requires {name}={wanted}, not {env.get(name, 'unset')}. {_FIX}"
            yield rule.error((ENV_PREFIX + name, key), message, {ENV_PREFIX + name: int(wanted)})
    key = "model.attention_backend"
    for kernel in ("flash", "fused", "unfused"):
        name, wanted = f"NVTE_{kernel.upper()}_ATTN", str(int(cfg.get(key) in ("auto", kernel)))
        if env.get(name, wanted) != wanted:
            message = f"{name}={env[name]} contradicts {setting(cfg, key)}, from which Megatron-Core sets it."
            advice = f"Unset the variable, and choose the kernel with {key}."
            yield ATTENTION_ENVIRONMENT.error(
                (ENV_PREFIX + name, key), f"{message} {advice}", {ENV_PREFIX + name: None}
            )


def _determinism(cfg: ConfigContainer, env: dict[str, str]) -> Iterator[Problem]:
    if lacks_deterministic_experts(cfg, env):
        name, value = (FUSED_EXPERTS, 0) if cfg.get(_MODE) else (FREE, 1)
        message = f"{FUSED_EXPERTS}=1 has no deterministic kernel for gated experts, which {FREE}=0 requires."
        keys = (ENV_PREFIX + FREE, ENV_PREFIX + FUSED_EXPERTS)
        yield DETERMINISTIC_EXPERTS.error(keys, f"{message} Set {name}={value}.", {ENV_PREFIX + name: value})
    for name, allowed in _DETERMINISTIC_VALUES.items() if cfg.get(_MODE) else ():
        if name in env and not {part.strip() for part in env[name].split(",")} <= set(allowed):
            message = f"{name}={env[name]} is not deterministic, and {setting(cfg, _MODE)}. Set {name}={allowed[0]}."
            yield DETERMINISTIC_LIBRARIES.error((ENV_PREFIX + name, _MODE), message, {ENV_PREFIX + name: allowed[0]})


def _connections(cfg: ConfigContainer, env: dict[str, str]) -> Iterator[Problem]:
    """With one work queue, kernels start in the order in which they were issued, whatever their streams."""
    model, one_queue, name = cfg.model, env.get(_CONNECTIONS) == "1", ENV_PREFIX + _CONNECTIONS
    on_hopper = cfg.target.gpu is not None and GPUS[cfg.target.gpu].architecture == "Hopper"
    split = model.tensor_model_parallel_size * model.context_parallel_size > 1
    if cfg.ddp.use_megatron_fsdp:
        if one_queue:
            message = f"{_CONNECTIONS}=1 would serialize the collectives of ddp.use_megatron_fsdp=true."
            yield FSDP_CONNECTIONS.error((name, "ddp.use_megatron_fsdp"), f"{message} {_FIX}")
    elif cfg.get(_COMBINED):
        if one_queue:
            message = f"{_CONNECTIONS}=1 keeps {setting(cfg, _COMBINED)} from overlapping the token exchange."
            yield SLOW_ENVIRONMENT.warning((name, _COMBINED), f"{message} {_FIX}")
    elif on_hopper and split and not one_queue:
        message = f"On Hopper, tensor and context parallelism overlap their collectives only with {_CONNECTIONS}=1."
        yield HOPPER_CONNECTIONS.warning((name, TP), f"{message} {_FIX}")


def _slowing(cfg: ConfigContainer, env: dict[str, str]) -> Iterator[Problem]:
    model, registered = cfg.model, cfg.ddp.nccl_ub
    fused = model.num_moe_experts and model.use_transformer_engine_op_fuser and not cfg.get(_MODE)
    for name, value, applies, effect in (
        ("CUDA_LAUNCH_BLOCKING", "1", True, "makes the host wait for every kernel, so nothing overlaps"),
        ("TORCH_NCCL_BLOCKING_WAIT", "1", True, "makes the host wait for collectives, which defeats their overlap"),
        ("NCCL_P2P_DISABLE", "1", cfg.target.num_gpus > 1, "keeps NCCL from using NVLink"),
        ("NCCL_NVLS_ENABLE", "0", registered, "keeps ddp.nccl_ub=true from using NVLink SHARP"),
        (
            _ALLOCATOR,
            "expandable_segments:true",
            registered,
            "gives memory that ddp.nccl_ub=true cannot register before torch 2.11",
        ),
        (
            "CUDA_GRAPHS_USE_NODE_PRIORITY",
            "0",
            weight_shards(cfg) > 1,
            "keeps a CUDA graph's weight gathers from overlapping",
        ),
        ("NCCL_PROTO", "simple", weight_shards(cfg) > 1, "slows the small gathers of sharded weights"),
        (
            FUSED_EXPERTS,
            "0",
            fused and precision_of(cfg) in ("fp8mx", "nvfp4"),
            "turns off the op fuser's expert kernels",
        ),
    ):
        if applies and value in env.get(name, "").lower().split(","):
            yield SLOW_ENVIRONMENT.warning((ENV_PREFIX + name,), f"{name}={env[name]} {effect}. Unset the variable.")
