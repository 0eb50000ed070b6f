"""Rows of measurements in other people's terms, as configs.

A row describes its model in one of three ways: by a catalogue model's name, by its shape with a few options, or by
the arguments that Megatron-LM was given. Whatever it leaves out has the default of the software that ran it.
"""

import ast
import contextlib
import re

from perf_recipes import catalog, tuning
from perf_recipes.config import GPUS, ConfigContainer, parse_layout
from perf_recipes.config.arithmetic import CP, EP, PP, TP, VP
from perf_recipes.config.container import known_keys
from perf_recipes.errors import ConfigError
from perf_recipes.resolve import Resolution, derive

_PRECISIONS = {"fp8": "fp8cs", "mxfp8": "fp8mx", "fp16": "bf16"}  # FP16 has the sizes and the peak rate of BF16.
_LAYOUT = {"tp": TP, "pp": PP, "vp": VP, "cp": CP, "ep": EP}
_BATCH = {"seq_length": "model.seq_length", "micro": "train.micro_batch_size", "global": "train.global_batch_size"}
_KEYS = frozenset(known_keys())
_GPT2_VOCABULARY = 50257

# Megatron-LM's defaults, where ours differ.
_MEGATRON_LM = {
    "model.normalization": "LayerNorm",
    "model.activation_func": "gelu",
    "model.gated_linear_unit": False,
    "model.add_bias_linear": True,
    "model.share_embeddings_and_output_weights": True,
    "model.hidden_dropout": 0.1,
    "model.attention_dropout": 0.1,
    "model.position_embedding_type": "none",  # Its learned positions are a small table that we do not build.
    "model.vocab_size": _GPT2_VOCABULARY,
    "model.q_lora_rank": None,
    "model.moe_grouped_gemm": False,
    "model.moe_token_dispatcher_type": "allgather",
    "model.apply_rope_fusion": True,
    "model.bias_activation_fusion": True,
    "model.bias_dropout_fusion": True,
    "model.masked_softmax_fusion": True,
    "model.gradient_accumulation_fusion": True,
    "ddp.grad_reduce_in_fp32": True,
    "ddp.bucket_size": None,
    "ddp.data_parallel_sharding_strategy": "optim_grads_params",
    "optimizer.use_distributed_optimizer": False,
    "comm_overlap.overlap_grad_reduce": False,
    "comm_overlap.overlap_param_gather": False,
}
# Arguments that are not the name of one of our keys.
_SWITCHES = {
    "swiglu": {"model.activation_func": "silu", "model.gated_linear_unit": True},
    "squared_relu": {"model.activation_func": "squared_relu", "model.bias_activation_fusion": False},
    "quick_geglu": {"model.activation_func": "quick_gelu", "model.gated_linear_unit": True},
    "untie_embeddings_and_output_weights": {"model.share_embeddings_and_output_weights": False},
    "disable_bias_linear": {"model.add_bias_linear": False},
    "no_rope_fusion": {"model.apply_rope_fusion": False},
    "no_bias_gelu_fusion": {"model.bias_activation_fusion": False},
    "no_bias_swiglu_fusion": {"model.bias_activation_fusion": False},
    "grad_reduce_in_bf16": {"ddp.grad_reduce_in_fp32": False},
    "recompute_activations": {"model.recompute_granularity": "selective"},
    "use_flash_attn": {"model.attention_backend": "flash"},
    "use_torch_fsdp2": {"ddp.use_megatron_fsdp": True},  # It shards the same three things.
    "fp16": {"ddp.grad_reduce_in_fp32": False},
    "fp8_param_gather": {"mixed_precision.fp8_param_gather": True},
}
_RENAMED = {
    "num_experts": "num_moe_experts",
    "norm_epsilon": "layernorm_epsilon",
    "fp8_format": "fp8",
    "hybrid_override_pattern": "hybrid_layer_pattern",
    "decoder_first_pipeline_num_layers": "num_layers_in_first_pipeline_stage",
    "decoder_last_pipeline_num_layers": "num_layers_in_last_pipeline_stage",
}


def config_of(row):
    """The config that a row ran. Raises `ConfigError` for a GPU or a named model that is unknown here."""
    if "megatron_args" in row:
        return _from_arguments(row, row["megatron_args"])
    if "hidden_size" in row["model"]:
        return _from_arguments(row, _as_arguments(row))
    return _from_recipe(row)


def _gpu(row):
    return catalog.gpu_name(row["gpu"].partition("-")[0])


def _precision(row):
    return catalog.precision_name(_PRECISIONS.get(row["precision"], row["precision"]))


def _placement(row):
    values = {key: row["layout"][name] for name, key in _LAYOUT.items() if name in row["layout"]}
    values |= {key: row["batch"][name] for name, key in _BATCH.items()}
    return values | {"target.gpu": _gpu(row), "target.num_gpus": row["num_gpus"]}


def _from_recipe(row):
    """The catalogue's nearest recipe, with the row's layout typed over it."""
    spelt, typed = re.sub(r"[^a-z0-9]", "", row["model"]["name"].lower()), _placement(row)
    recipes = [recipe for recipe in catalog.list_recipes() if recipe.model.replace("_", "") == spelt]
    if not recipes:
        raise ConfigError(f"No recipe describes the model {row['model']['name']}.")
    gpu, precision, sharded = _gpu(row), _precision(row), bool(row["layout"].get("fsdp"))

    def kinship(recipe):
        same_generation = GPUS[recipe.gpu].architecture == GPUS[gpu].architecture
        return "proxy" not in (recipe.variant or ""), recipe.gpu == gpu, same_generation, recipe.precision == precision

    def likeness(cfg):
        agreeing = sum(cfg.get(key) == value for key, value in typed.items())
        return cfg.ddp.use_megatron_fsdp == sharded, agreeing, -len(cfg.target.recipe)

    closest = max(map(kinship, recipes))
    cfg = max((catalog.load_recipe(recipe.name) for recipe in recipes if kinship(recipe) == closest), key=likeness)
    if tuning.precision_of(cfg) != precision:
        tuning.set_precision(cfg, precision)
    if row["layout"].get("fsdp") is not None or typed[PP] > 1:
        typed["ddp.use_megatron_fsdp"] = sharded
    resolution = Resolution(cfg)
    for key, value in typed.items():
        if value is None or key in (VP, "train.global_batch_size") or cfg.get(key) != value:
            resolution.set_typed(key, value)
    resolution.mark()
    return derive(resolution, environ={}).config


def _as_arguments(row):
    """A shape and its options, in Megatron-LM's words."""
    model, options = row["model"], row.get("options", {})
    arguments = model | options | {"group_query_attention": "num_query_groups" in model}
    arguments |= {
        "untie_embeddings_and_output_weights": model.get("untied_embeddings", False),
        "disable_bias_linear": not model.get("bias", True),
        "use_distributed_optimizer": options.get("distributed_optimizer", False),
        "grad_reduce_in_bf16": options.get("grad_dtype") == "bf16",
        "overlap_grad_reduce": options.get("communication_overlap", False),
        "overlap_param_gather": options.get("communication_overlap", False),
        "attention_backend": "auto" if options.get("fused_attention", True) else "unfused",
    }
    if model.get("swiglu"):  # The Llama and DeepSeek line, which has rotary positions and no dropout.
        arguments |= {"position_embedding_type": "rope", "hidden_dropout": 0.0, "attention_dropout": 0.0}
    if model.get("num_moe_experts"):
        dense = model.get("dense_layers", 0)
        arguments["moe_layer_freq"] = [0] * dense + [1] * (model["num_layers"] - dense)
    if fusion := options.get("cross_entropy_fusion"):
        arguments |= {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": fusion}
    if (redone := options.get("recompute")) == "full":
        arguments |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    elif redone:
        modules = ["core_attn"] if redone == "selective" else redone if isinstance(redone, list) else [redone]
        arguments |= {"recompute_granularity": "selective", "recompute_modules": modules}
    return arguments


def _from_arguments(row, arguments):
    cfg = ConfigContainer()
    for key, value in _MEGATRON_LM.items():
        cfg.set(key, value)
    if row["precision"] == "fp32":
        cfg.mixed_precision.bf16 = False
    elif (precision := _precision(row)) != "bf16":
        tuning.set_precision(cfg, precision)
        tuning.gather_in_bf16(cfg)
    for name, value in arguments.items():
        for key, setting in _settings(name, value):
            with contextlib.suppress(ConfigError):  # Such as learned positions, which our configs do not offer.
                cfg.set(key, setting)
    for key, value in _placement(row).items():
        cfg.set(key, value)
    cfg.target.gpus_per_node = GPUS[cfg.target.gpu].gpus_per_node
    _complete(cfg, arguments)
    return cfg


def _settings(name, value):
    """The keys that an argument may stand for, with its value for each."""
    if name in _SWITCHES:
        return _SWITCHES[name].items() if value else ()
    if name.startswith("no_"):
        name, value = name.removeprefix("no_"), not value
    if name == "moe_layer_freq" and isinstance(value, str):
        value = _evaluated(ast.parse(value, mode="eval").body)
    elif isinstance(value, str) and (value.startswith("[") or name.endswith("_modules")):
        value = value.strip("[]").replace(",", " ").split()
    elif isinstance(value, str) and name.endswith("_dtype") and not name.startswith("moe_"):
        value = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp8": "uint8"}.get(value, value)
    elif isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = float(value)
    keys = (f"{section}.{_RENAMED.get(name, name)}" for section in ("model", "ddp", "optimizer"))
    return [(key, value) for key in keys if key in _KEYS][:1]  # Most arguments are about data, logs and checkpoints.


def _evaluated(node):
    """A list written as Python, such as ([0]*3+[1]*13)."""
    if not isinstance(node, ast.BinOp):
        return ast.literal_eval(node)
    left, right = _evaluated(node.left), _evaluated(node.right)
    return left + right if isinstance(node.op, ast.Add) else left * right


def _complete(cfg, arguments):
    """What Megatron-LM derives from its other arguments."""
    model, ranks = cfg.model, cfg.model.pipeline_model_parallel_size
    if "ffn_hidden_size" not in arguments:
        model.ffn_hidden_size = (
            model.hidden_size * 8 // 3 // 64 * 64 if model.gated_linear_unit else 4 * model.hidden_size
        )
    if "kv_channels" not in arguments:
        model.kv_channels = model.hidden_size // model.num_attention_heads
    if not arguments.get("group_query_attention"):
        model.num_query_groups = model.num_attention_heads
    if model.hybrid_layer_pattern:
        decoder, *depths = model.hybrid_layer_pattern.split("/")
        model.update(is_hybrid_model=True, num_layers=len(decoder.replace("|", "")))
        if depths:
            model.update(mtp_num_layers=len(depths), mtp_hybrid_override_pattern=depths[0])
        chunks = (decoder.count("|") + 1) // ranks
    elif model.pipeline_model_parallel_layout:
        chunks = len(parse_layout(model.pipeline_model_parallel_layout)) // ranks
    elif each := arguments.get("num_layers_per_virtual_pipeline_stage"):
        chunks = model.num_layers // ranks // each
    else:
        chunks = arguments.get("num_virtual_stages_per_pipeline_rank") or model.virtual_pipeline_model_parallel_size
    model.virtual_pipeline_model_parallel_size = chunks if ranks > 1 and (chunks or 1) > 1 else None
    interleaved = model.virtual_pipeline_model_parallel_size is not None
    overlapped = interleaved and not arguments.get("no_overlap_p2p_communication")
    model.update(overlap_p2p_comm=overlapped, batch_p2p_comm=ranks > 1 and not overlapped)
    model.sequence_parallel &= model.tensor_model_parallel_size > 1
    model.apply_rope_fusion &= model.position_embedding_type == "rope"
    model.cpu_offloading = model.cpu_offloading_num_layers > 0
    if arguments.get("transformer_impl") == "local":
        model.attention_backend = "local"
    if not cfg.ddp.use_megatron_fsdp:
        cfg.ddp.data_parallel_sharding_strategy = "no_shard"
