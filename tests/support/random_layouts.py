"""Seeded random layouts of tiny models, among those that `check` accepts, and how far each is from one process."""

import functools
import random

from perf_recipes.checks import check
from perf_recipes.config.layers import decoder_symbols, has_delta_net
from perf_recipes.resolve import Resolution, derive
from support import same_weights, tiny
from support.runs import on_ranks

TOLERANCE = 1e-4
_RECOMPUTABLE = ["core_attn", "layernorm", "mlp", "moe", "moe_act", "mla_up_proj", "shared_experts"]
_OF_DELTA_NETS = ["gdn", "gdn_norm_out"]


def _architecture(chance):
    family = chance.choice([*tiny.FAMILIES, "deepseek"])
    settings = {"share_embeddings_and_output_weights": chance.random() < 0.4}
    if family == "hybrid":
        settings["mtp_num_layers"] = chance.choice([0, 2])
    elif family != "gpt-oss":
        settings["mtp_num_layers"] = chance.choice([0, 1, 2] if family == "deepseek" else [0, 1])
    return family, tuple(settings.items())


def _split(chance, symbols, stages):
    """Cut anywhere, so a stage may be empty."""
    cuts = [0, *sorted(chance.choices(range(1, len(symbols)), k=stages - 1)), len(symbols)]
    return "|".join(symbols[cuts[stage] : cuts[stage + 1]] for stage in range(stages))


def _layout(chance, cfg):
    model, ranks = cfg.model, chance.choice([2, 3, 4, 4])
    pp = chance.choice([size for size in (1, 2, 2, 3, 4) if ranks % size == 0])
    tp, cp = chance.choice([(a, b) for a in (1, 2) for b in (1, 2) if ranks // pp % (a * b) == 0])
    vp = chance.choice([None, 2]) if pp > 1 else None
    settings = {
        "tensor_model_parallel_size": tp,
        "sequence_parallel": tp > 1 and chance.random() < 0.8,
        "context_parallel_size": cp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vp,
        "deallocate_pipeline_outputs": chance.random() < 0.5,
    }
    if model.num_moe_experts:
        sizes = chance.choice([(a, b) for a in (1, 2, 4) for b in (1, 2) if ranks // pp % (a * b) == 0])
        settings["expert_model_parallel_size"], settings["expert_tensor_parallel_size"] = sizes
    if pp > 1 and model.hybrid_layer_pattern:
        settings["hybrid_layer_pattern"] = _split(chance, decoder_symbols(cfg), pp * (vp or 1))
    elif pp > 1 and chance.random() < 0.85:
        symbols = f"E{'t' * model.num_layers}{'m' * (model.mtp_num_layers or 0)}L"
        settings["pipeline_model_parallel_layout"] = _split(chance, symbols, pp * (vp or 1))
    if (recompute := chance.choice([None, "selective", "block", "uniform"])) == "selective":
        settings["recompute_modules"] = chance.sample(
            _RECOMPUTABLE + _OF_DELTA_NETS * has_delta_net(cfg) + ["mhc"] * 3 * model.enable_mhc_connections,
            chance.randint(1, 2),
        )
    elif recompute:
        settings |= {"recompute_granularity": "full", "recompute_method": recompute, "recompute_num_layers": 1}
    return ranks, settings


def _config(family, architecture):
    cfg = tiny.FAMILIES[family]()
    cfg.model.update(**dict(architecture))
    cfg.train.update(global_batch_size=12, micro_batch_size=1, train_iters=2)  # which 1 to 4 ranks can share
    return cfg


def draw(seed):
    """The architecture, the settings that were asked for, and their resolved config."""
    chance = random.Random(seed)
    architecture = _architecture(chance)
    while True:
        resolution = Resolution(_config(*architecture))
        ranks, settings = _layout(chance, resolution.config)
        resolution.config.model.update(**settings)
        resolution.config.target.update(num_gpus=ranks, gpus_per_node=ranks)
        resolution.config.train.global_batch_size = 12
        if check(derive(resolution, environ={})).ok:
            return architecture, {"ranks": ranks, **settings}, resolution.config


@functools.cache
def _one_process(architecture):
    return on_ranks(1, same_weights.train, _config(*architecture))[0]


def error(architecture, cfg):
    """The largest relative difference from one process, in any loss or gradient norm of any step and rank."""
    expected = same_weights.figures(_one_process(architecture))
    return max(
        abs(got[name] / value - 1)
        for records in on_ranks(cfg.target.num_gpus, same_weights.train, cfg, timeout=90)
        for got, wanted in zip(same_weights.figures(records), expected, strict=True)
        for name, value in wanted.items()
    )
