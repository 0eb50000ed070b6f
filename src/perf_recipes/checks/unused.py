"""Settings that nothing would act on: in any run, in this model, or without another setting."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from perf_recipes.checks.companions import companions
from perf_recipes.config import ConfigContainer
from perf_recipes.config.layers import has_compressed_attention, has_delta_net, layer_symbols
from perf_recipes.config.megatron import foreign_settings
from perf_recipes.config.standing import IGNORED, Ignored, keys_of
from perf_recipes.findings import Problem, Rule, setting
from perf_recipes.model.layers import KINDS
from perf_recipes.model.spec import ModelSpec
from perf_recipes.resolve import Resolution

IGNORED_SETTING = Rule("ignored-setting", "policy")
UNUSED_SETTING = Rule("unused-setting", "policy")
UNCOUNTED = Rule("uncounted", "policy")


def problems(resolution: Resolution, spec: ModelSpec) -> Iterator[Problem]:
    """Most are warnings, since one set of overrides is often given to several models."""
    cfg, defaults = resolution.config, ConfigContainer()
    foreign = foreign_settings(cfg)
    ignored = {key: IGNORED[key] for key in foreign if key in IGNORED}
    for key, (why, matters) in (ignored | {key: Ignored(why, True) for key, why in _unsupported(cfg)}).items():
        if matters:
            message = f"{setting(cfg, key)} is not supported: {why}. Try {setting(defaults, key)}."
            yield IGNORED_SETTING.error((key,), message, {key: defaults.get(key)})
        else:
            yield UNUSED_SETTING.warning((key,), f"{setting(cfg, key)} has no effect: {why}. Remove it.")
    for key in dict.fromkeys([*filter(resolution.changed, resolution.typed), *foreign]):
        if key not in IGNORED and (cfg.get(key) or defaults.get(key)):  # Turning a feature off is never idle.
            yield from _unused(spec, key)
    for key in spec.unmodelled():
        message = (
            f"{setting(cfg, key)} is not in the parameter and FLOP counts, nor in the memory and time predictions."
        )
        yield UNCOUNTED.warning((key,), f"{message} Compare runs by step time.")


def _unsupported(cfg: ConfigContainer) -> Iterator[tuple[str, str]]:
    """Changes to the model or its training that another kind of model would make, and this one would not."""
    model, hybrid, latent = cfg.model, cfg.model.hybrid_layer_pattern is not None, cfg.model.multi_latent_attention
    compressed = has_compressed_attention(cfg)
    odd_heads = model.attention_output_gate or model.num_query_groups < model.tensor_model_parallel_size
    for names, applies, why in (
        ("moe_shortcut_connection enable_mhc_connections", not hybrid, "only hybrid models implement it"),
        (
            "experimental_attention_variant",
            not (has_delta_net(cfg) or compressed),
            "it is for a transformer with model.linear_attention_freq, or a hybrid with W, C or H layers",
        ),
        ("attention_output_gate", latent, "latent attention has no output gate"),
        ("moe_num_hash_layers", not hybrid, "hash routing is built only in hybrid models"),
        (
            "window_size qk_clip log_max_attention_logit attn_logit_softcapping",
            compressed,
            "compressed attention does not read it",
        ),
        ("rope_scaling", hybrid, "hybrid models do not read it"),
        (
            "multi_latent_attention",
            hybrid and ("*" in layer_symbols(cfg) if compressed else cfg.target.backend != "portable"),
            "a hybrid's * layers are ordinary attention",
        ),
        ("no_rope_freq softmax_scale qk_l2_norm add_qkv_bias", latent, "latent attention does not read it"),
        ("rope_scaling", latent, "latent attention takes its scaling from model.rope_type"),
        (
            "qk_clip",
            not latent and (model.qk_layernorm or cfg.get("model.qk_l2_norm")),
            "the norms of queries and keys would undo the clipping",
        ),
        ("qk_clip", not latent and odd_heads, "it cannot clip gated heads, or key heads that ranks share"),
    ):
        if applies:
            yield from ((key, why) for key in keys_of(model=names) if cfg.get(key))
    if latent and not hybrid and model.position_embedding_type == "none":
        yield "model.position_embedding_type", "latent attention always applies rotary embeddings"


def _unused(spec: ModelSpec, key: str) -> Iterator[Problem]:
    cfg, (section, _, name) = spec.cfg, key.partition(".")
    owners = tuple(kind for kind in KINDS if section == "model" and kind.owns(name))
    if owners and not any(isinstance(layer, owners) for layer in spec.layers):
        message = f"{setting(cfg, key)} has no effect, because the model has no {owners[0].title} layers. Remove it."
        yield UNUSED_SETTING.warning((key,), message)
        return
    for companion in companions(cfg):
        if not companion.present and any(fnmatchcase(key, pattern) for pattern in companion.keys):
            message = f"{setting(cfg, key)} has no effect without {companion.name}. Add that, or remove the setting."
            yield UNUSED_SETTING.warning((key, *companion.causes), message)
            return
