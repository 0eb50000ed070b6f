"""`perf-recipes show`: a recipe's layout at a glance, or where one of its values came from."""

import argparse
import json
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from perf_recipes.checks import check
from perf_recipes.cli.check import report
from perf_recipes.config import ConfigContainer
from perf_recipes.config.values import show
from perf_recipes.credentials import masked
from perf_recipes.describe import describe
from perf_recipes.published_runs import Comparison, compare
from perf_recipes.resolve import add_flags, resolve
from perf_recipes.resolve.explain import explain
from perf_recipes.resolve.origin import why


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of `run_script.py`, and `--why`."""
    add_flags(parser)
    parser.add_argument("--why", metavar="KEY", help="say where this key's value came from")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    """A config that is refused has no layout, but its values still have histories."""
    resolution = resolve(args)
    cfg = resolution.config
    if args.why:
        history = why(resolution, args.why, args.recipe)
        answer = {"key": args.why, "value": masked(cfg.get(args.why), args.why), "history": history}
        lines = [f"{args.why}={show(answer['value'])}", *(f"  {step}" for step in history)]
        print(json.dumps(answer, indent=2) if args.json else "\n".join(lines))
        return 0
    findings = check(resolution, ask_megatron=False)
    findings.raise_errors()
    found = compare(cfg, cfg.target.gpu, 1)
    facts = describe(cfg) | {"published": found.published and asdict(found.published)}
    if args.json:
        print(json.dumps(facts | {"config": masked(cfg.flat())}, indent=2))
    else:
        print("\n".join([*_lines(cfg, facts, found), *explain(resolution)]))
    report(findings)
    return 0


def _lines(cfg: ConfigContainer, facts: dict[str, Any], found: Comparison) -> Iterator[str]:
    model, train = cfg.model, cfg.train
    experts = f", top {model.moe_router_topk} of {model.num_moe_experts} experts" if model.num_moe_experts else ""
    sizes = {name.upper().replace("EXPERT_", "expert "): size for name, size in facts["parallel"].items() if size}
    rows = {
        "Model": f"{_count(facts['parameters'])} parameters, {model.num_layers} layers of width {model.hidden_size}"
        f"{experts}; {_count(facts['flops_per_token'])} FLOPs per token",
        "Cluster": f"{facts['num_gpus']} x {facts['gpu'] or 'GPU'}, {cfg.target.gpus_per_node} in a node; "
        + facts["precision"],
        "Parallel": ", ".join(f"{name} {size}" for name, size in sizes.items()),
        "Step": f"{train.global_batch_size} sequences of {model.seq_length} tokens: {facts['microbatches']} "
        f"microbatches of {train.micro_batch_size} on each rank",
        "Memory": f"about {facts['static_memory_gib']} GiB of weights, gradients and optimizer state on a GPU",
        "Published": result.words if (result := found.published) else f"nothing comparable: {found.why_not}",
        "Features": "; ".join(_features(cfg)) or "none",
    }
    for rank in range(model.pipeline_model_parallel_size):
        rows[f"PP rank {rank}"] = " | ".join(_stage(stage) for stage in facts["stages"] if stage["rank"] == rank)
    yield facts["recipe"] or "A config"
    for label, text in rows.items():
        yield from textwrap.wrap(text, 120, initial_indent=f"  {label:<12}", subsequent_indent=" " * 14)
    if facts["environment"]:
        yield "Environment"
        yield from (f"  {name}={value}" for name, value in facts["environment"].items())


def _count(number: int) -> str:
    return f"{number / 1e9:,.1f}B" if number >= 1e9 else f"{number / 1e6:.1f}M"


def _stage(stage: dict[str, Any]) -> str:
    layers = stage["layers"]
    span = [f"layers {layers[0]}-{layers[-1]}" if len(layers) > 1 else f"layer {layers[0]}"] if layers else []
    return " + ".join(["embedding"] * stage["embedding"] + span + ["MTP"] * stage["mtp"] + ["loss"] * stage["loss"])


def _features(cfg: ConfigContainer) -> list[str]:
    model, overlap = cfg.model, cfg.comm_overlap
    features = {
        f"{model.moe_flex_dispatcher_backend or model.moe_token_dispatcher_type} dispatch": model.num_moe_experts,
        "forced routing balance": model.num_moe_experts and model.moe_router_force_load_balancing,
        "combined 1F1B": overlap.overlap_moe_expert_parallel_comm,
        "TP overlap": overlap.tp_comm_overlap,
        "Megatron-FSDP": cfg.ddp.use_megatron_fsdp,
        "one graph for the step": model.cuda_graph_impl == "full_iteration",
        f"graphs of {', '.join(model.cuda_graph_modules) or 'each layer'}": model.cuda_graph_impl
        in ("local", "transformer_engine"),
        "full recompute": model.recompute_granularity == "full",
        f"recompute of {', '.join(model.recompute_modules or [])}": model.recompute_modules,
        f"offload of {model.cpu_offloading_num_layers} layers": model.cpu_offloading,
        f"offload of {', '.join(model.offload_modules or [])}": model.offload_modules,
    }
    return [name for name, used in features.items() if used]
