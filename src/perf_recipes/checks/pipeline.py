"""The layers must be as many as the model says, and each must have a pipeline stage."""

import re
from collections.abc import Iterator

from perf_recipes.config import ConfigContainer, balanced_layout, full_hybrid_pattern, parse_layout
from perf_recipes.config.arithmetic import PP, VP, is_interleaved, pipeline_stages
from perf_recipes.config.layers import decoder_symbols, mtp_symbols
from perf_recipes.config.layout import LAYOUT_KEY
from perf_recipes.errors import ConfigError
from perf_recipes.findings import Problem, Rule, nearest_multiples, setting
from perf_recipes.model.spec import kinds_of
from perf_recipes.resolve.shape import PATTERN, UNEVEN_SPLITS, split_pattern

HYBRID_LAYOUT = Rule("hybrid-layout", "policy")
TWO_SPLITS = Rule("two-splits", "impossible")
HYBRID_SPLIT = Rule("hybrid-split", "policy")
LAYOUT_ALONE = Rule("layout-alone", "policy")
LAYOUT_SYNTAX = Rule("layout-syntax", "impossible")
LAYOUT = Rule("layout", "impossible")
HYBRID_PATTERN = Rule("hybrid-pattern", "impossible")
HYBRID_DEPTH = Rule("hybrid-depth", "policy")
HYBRID_STAGES = Rule("hybrid-stages", "impossible")
EVEN_SPLIT = Rule("even-split", "impossible")

_LAYERS = "model.num_layers"
_MTP = "model.mtp_num_layers"
_MTP_PATTERN = "model.mtp_hybrid_override_pattern"


def problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """A model is split by its hybrid pattern, by a layout, or evenly."""
    model = cfg.model
    pattern, layout = model.hybrid_layer_pattern, model.pipeline_model_parallel_layout
    if pattern is not None:
        yield from _pattern(cfg, pattern)
    if layout is not None and pattern is not None:
        message = f"A hybrid model ignores {LAYOUT_KEY}. Leave it out, and put | between the stages of {PATTERN}."
        yield HYBRID_LAYOUT.error((LAYOUT_KEY, PATTERN), message, {LAYOUT_KEY: None})
    elif layout is not None:
        yield from _layout(cfg, layout)
    if pattern is not None and (counted_in := tuple(filter(cfg.get, UNEVEN_SPLITS[2:]))):
        message = (
            f"A hybrid model ignores {' and '.join(counted_in)}. Remove that, "
            f"and put | between the stages of {PATTERN}."
        )
        yield HYBRID_SPLIT.error((*counted_in, PATTERN), message, dict.fromkeys(counted_in, False))
    elif layout is None and "|" not in (pattern or ""):
        yield from _even_split(cfg)
    else:
        for key in filter(cfg.get, UNEVEN_SPLITS):
            source = PATTERN if layout is None else LAYOUT_KEY
            yield TWO_SPLITS.error(
                (key, source),
                f"{setting(cfg, key)} and {source} both split the layers. Keep one.",
                {key: False if cfg.get(key) is True else None},
            )


def _layout(cfg: ConfigContainer, layout: str) -> Iterator[Problem]:
    try:
        stages = parse_layout(layout)
    except ConfigError as unreadable:
        yield LAYOUT_SYNTAX.error(unreadable.keys, str(unreadable))
        return
    model, symbols, wanted = cfg.model, "".join(stages), pipeline_stages(cfg)
    if cfg.get(PP) == 1 and len(stages) > 1:
        message = f"{setting(cfg, LAYOUT_KEY)} has {len(stages)} stages, but {setting(cfg, PP)}. Try {LAYOUT_KEY}=null."
        yield LAYOUT_ALONE.error((LAYOUT_KEY, PP), message, {LAYOUT_KEY: None})
        return
    mtp = model.mtp_num_layers or 0
    mtp_stages = [index for index, stage in enumerate(stages) if "m" in stage]
    mtp_misplaced = len(mtp_stages) > 1 or any(index < len(stages) - cfg.get(PP) for index in mtp_stages)
    # Megatron-Core synchronizes one embedding on each rank, so it would leave MTP's copy at zero.
    mtp_beside_embedding = any(index and index % cfg.get(PP) == 0 for index in mtp_stages)
    faults = {
        (PP, VP): len(stages) != wanted
        and f"has {len(stages)} stages, but {setting(cfg, PP)} and {setting(cfg, VP)} make {wanted}",
        (_LAYERS,): symbols.count("t") != model.num_layers
        and f"has {symbols.count('t')} decoder layers, but {setting(cfg, _LAYERS)}",
        (_MTP,): symbols.count("m") != mtp and f"has {symbols.count('m')} MTP layers, but {setting(cfg, _MTP)}",
        (PP,): mtp_misplaced and "must keep its MTP layers together, in the last chunk of a rank",
        (VP,): mtp_beside_embedding
        and not mtp_misplaced
        and "puts MTP in a later chunk of the first pipeline rank, where its embedding would not be trained",
        (): not (re.fullmatch("Et*m*L", symbols) and "E" in stages[0] and "L" in stages[-1])
        and "must run from E in the first stage, through the t and then the m layers, to L in the last",
    }
    fix = f"Try {balanced_layout(model.num_layers, mtp, wanted)}, or leave" if wanted <= model.num_layers else "Leave"
    proposals: list[dict[str, object]] = (
        [{LAYOUT_KEY: balanced_layout(model.num_layers, mtp, wanted)}] if wanted <= model.num_layers else []
    )
    for keys, fault in faults.items():
        if fault:
            yield LAYOUT.error(
                (LAYOUT_KEY, *keys),
                f"{setting(cfg, LAYOUT_KEY)} {fault}. {fix} it out to have it derived.",
                *proposals,
            )


def _pattern(cfg: ConfigContainer, pattern: str) -> Iterator[Problem]:
    model, layers, stages = cfg.model, decoder_symbols(cfg), pipeline_stages(cfg)
    for key, symbols in ((PATTERN, layers), (_MTP_PATTERN, mtp_symbols(cfg) if model.mtp_num_layers else "M")):
        if not symbols or set(symbols) - kinds_of(cfg).keys():
            *others, last = (f"{symbol} ({kind.title})" for symbol, kind in kinds_of(cfg).items())
            message = f"{setting(cfg, key)} must be made of {', '.join(others)} and {last}, such as *E."
            yield HYBRID_PATTERN.error((key,), message)
    if len(layers) != model.num_layers:
        message = (
            f"{PATTERN} has {len(layers)} layers, but {setting(cfg, _LAYERS)}. Set only one of them, "
            "and the other is derived."
        )
        yield HYBRID_DEPTH.error((PATTERN, _LAYERS), message, {_LAYERS: len(layers)})
    if "/" in pattern and pattern != full_hybrid_pattern(cfg):
        message = f"The MTP depths after / in {PATTERN} must be alike, and agree with {_MTP} and {_MTP_PATTERN}."
        yield HYBRID_PATTERN.error(
            (PATTERN, _MTP, _MTP_PATTERN),
            f"{message} Try {full_hybrid_pattern(cfg)}.",
            {PATTERN: full_hybrid_pattern(cfg)},
        )
    if ("|" in pattern or is_interleaved(cfg)) and pattern.count("|") + 1 != stages and stages <= len(layers):
        yield HYBRID_STAGES.error(
            (PATTERN, PP, VP),
            f"{PATTERN} has {pattern.count('|') + 1} stages, but {setting(cfg, PP)} and {setting(cfg, VP)} make "
            f"{stages}. Try {split_pattern(layers, stages)}.",
            {PATTERN: split_pattern(layers, stages)},
        )
    elif "|" in pattern and stages > len(layers):
        yield HYBRID_STAGES.error(
            (PATTERN, PP, VP), f"{len(layers)} layers cannot fill {stages} pipeline stages. Use fewer."
        )


def _even_split(cfg: ConfigContainer) -> Iterator[Problem]:
    """Stages that are given their own number of layers set aside, the rest share the rest."""
    model, chunks = cfg.model, cfg.model.virtual_pipeline_model_parallel_size or 1
    ends = {key: cfg.get(key) for key in UNEVEN_SPLITS[:2] if cfg.get(key) is not None}
    layers = model.num_layers - sum(ends.values()) + sum(map(cfg.get, UNEVEN_SPLITS[2:]))
    stages = (model.pipeline_model_parallel_size - len(ends)) * chunks
    if stages > 0 and layers > 0:
        if layers % stages == 0 and all(count > 0 and count % chunks == 0 for count in ends.values()):
            return
    elif stages == layers == 0:
        return
    keys = (_LAYERS, PP, *([VP] if chunks > 1 else []), *filter(cfg.get, UNEVEN_SPLITS[2:]), *ends)
    proposal: dict[str, object]
    if ends:
        fix, proposal = f"Leave out {' and '.join(ends)}", dict.fromkeys(ends)
    elif stages > layers:
        fix, proposal = f"Use fewer stages, or {stages} layers", {_LAYERS: stages}
    elif model.hybrid_layer_pattern is not None:
        proposal = {PATTERN: split_pattern(decoder_symbols(cfg), stages)}
        fix = f"Try {PATTERN}={proposal[PATTERN]}"
    elif layers == model.num_layers:
        proposal = {LAYOUT_KEY: balanced_layout(layers, model.mtp_num_layers or 0, stages)}
        fix = f"Try {LAYOUT_KEY}={proposal[LAYOUT_KEY]}"
    else:
        proposal = {_LAYERS: model.num_layers + -layers % stages}
        fix = f"With the embedding or the loss counted in, there must be {nearest_multiples(layers, stages)}"
    given = ", ".join(setting(cfg, key) for key in keys[1:])
    # A hybrid's stages take what they are given, even where that leaves one with no layers.
    yield (HYBRID_SPLIT if ends and model.hybrid_layer_pattern is not None else EVEN_SPLIT).error(
        keys,
        f"{setting(cfg, _LAYERS)} does not divide among the pipeline stages ({given}). {fix}.",
        proposal,
    )
