"""The checks against the real libraries: seeded random overrides on small models, each rehearsed.

What `check` accepts must build and step. What it refuses as impossible must raise. Run it all with `make differential`.
"""

import contextlib
import random
import re
import shlex
from collections import defaultdict
from dataclasses import dataclass

from perf_recipes import ConfigError, tuning
from perf_recipes.checks import check
from perf_recipes.config import data_parallel_size
from perf_recipes.findings import RULES
from perf_recipes.rehearsal import sampling, wheel
from perf_recipes.rehearsal.processes import Job, RehearsalError, run_jobs, warm_process
from perf_recipes.resolve import Resolution, add_flags, apply_flags, apply_overrides, derive, parse_args, select_recipe
from perf_recipes.resolve.flags import Parser
from support.command_lines import DEEPSEEK, DEEPSEEK_MX, LLAMA, LLAMA_PIPELINE, NANO, SUPER
from support.key_values import OUR_KEYS, values
from support.mistakes import FP8, GPT_OSS, H100, KIMI, LAYOUT, MISTAKES, MXFP8, PATTERN, QWEN, QWEN_MX, V4

IMPOSSIBLE = {name for name, rule in RULES.items() if rule.kind == "impossible" and name in MISTAKES}
RECIPES = [LLAMA, H100, FP8, MXFP8, LLAMA_PIPELINE, DEEPSEEK, DEEPSEEK_MX, QWEN, QWEN_MX, GPT_OSS, NANO, SUPER]
# A line for each rule. Most of the full-size ones break the same rule on a small model.
TRIGGERS = {rule: line for rule, line in MISTAKES.items() if rule in IMPOSSIBLE} | {
    "rank-grid": f"{DEEPSEEK} -ng 4",
    "sequence-split": f"{H100} -sl 254",
    "weight-shards": f"{H100} -cp 1 model.tensor_parallel_num_weight_shards=3",
    "microbatch-groups": f"{LLAMA_PIPELINE} -gb 4",
    "layout": f"{DEEPSEEK} '{LAYOUT}=Et|t|t|mL'",
    "even-split": f"{LLAMA_PIPELINE} --num_layers 5 {LAYOUT}=null",
    "two-splits": f"{DEEPSEEK} '{LAYOUT}=Et|t|t|tmL' model.account_for_loss_in_pipeline_split=true",
    "hybrid-stages": f"{NANO} -pp 2 -vp 2 '{PATTERN}=ME|*E'",
    "mtp-width": f"{DEEPSEEK} -tp 2 --hidden_size 255",
    "context-heads": f"{GPT_OSS} -cp 8",
    "experts-per-rank": f"{QWEN} --num_moe_experts 18",
    "router-topk": f"{QWEN} model.moe_router_topk=17",
    "routing-groups": f"{DEEPSEEK} model.moe_router_num_groups=1",
    "routing-group-size": f"{DEEPSEEK} --num_moe_experts 4 model.moe_router_fusion=false",
    "quantization-alignment": f"{MXFP8} --hidden_size 272",
    "bf16-edge-layers": f"{FP8} model.first_last_layers_bf16=true model.num_layers_at_end_in_bf16=3",
    "offloaded-layers": f"{H100} -ol 2",
    "layer-wise-features": f"{KIMI} -pp 1 -ep 2 ddp.num_distributed_optimizer_instances=2",
    "expert-megakernel": f"{V4} -ep 2 model.moe_megakernel_backend=mok",
    "hash-routing": f"{V4} -ep 2 -pp 4 '{PATTERN}=WE|CE|HE|CE' model.moe_num_hash_layers=2",
}
TRIGGERS = {rule: line for rule, line in TRIGGERS.items() if rule in IMPOSSIBLE}
# Every key can be drawn. These decide the most, so half of the draws are from them.
MAIN_KEYS = [key for key in OUR_KEYS if re.search(r"parallel_size|num_gpus|recompute|cuda_graph_|overlap|fp8$", key)]


def command_lines(count, seed=0):
    """Each rule's trigger alone; then recipes with random overrides, a third of them on top of a trigger."""
    rng, lines = random.Random(seed), dict.fromkeys(TRIGGERS.values())
    while len(lines) < count:
        start = rng.choice(list(TRIGGERS.values())) if rng.random() < 1 / 3 else rng.choice(RECIPES)
        keys = {rng.choice(rng.choice((OUR_KEYS, MAIN_KEYS))): None for _ in range(rng.randint(1, 4))}
        lines[" ".join([start, *(shlex.quote(f"{key}={rng.choice(values(key))}") for key in keys)])] = None
    return list(lines)[:count]


def shrink(cfg):
    """The recipe's features, on eight GPUs and a few narrow layers."""
    model = cfg.model
    piped = model.pipeline_model_parallel_size > 1
    sizes = {"tp": model.tensor_model_parallel_size, "cp": model.context_parallel_size}
    tuning.parallelize(cfg, pp=1 + piped, vp=2 if piped else None, ep=4 if model.num_moe_experts else 1, **sizes)
    model.update(num_layers=4 if piped else 2, hidden_size=256, ffn_hidden_size=512, seq_length=256, vocab_size=1024)
    model.update(num_attention_heads=8, num_query_groups=8 if model.multi_latent_attention else 4)
    model.update(make_vocab_size_divisible_by=128, pipeline_model_parallel_layout=None)
    if model.hybrid_layer_pattern:
        model.update(hybrid_layer_pattern="M*E", num_layers=3, mamba_num_heads=64, mamba_num_groups=4)
    if model.num_moe_experts:
        model.update(num_moe_experts=16, moe_ffn_hidden_size=256, moe_router_topk=4)
        model.moe_shared_expert_intermediate_size = model.moe_shared_expert_intermediate_size and 256
    if model.multi_latent_attention:
        model.update(moe_layer_freq=[0, 1, 1, 1], moe_router_num_groups=4, moe_router_group_topk=2)
    model.cuda_graph_warmup_steps = 2 if model.moe_paged_stash else 1
    cfg.target.num_gpus = 8
    cfg.train.update(micro_batch_size=1, global_batch_size=2 * data_parallel_size(cfg))
    return cfg


def resolve_small(line):
    parser = Parser()
    add_flags(parser)
    args = parse_args(parser, shlex.split(line))
    resolution = apply_flags(Resolution(shrink(select_recipe(args).config)), args)
    return derive(apply_overrides(resolution, args.overrides), environ={})


def build_and_step(cfg, backend, _ledger):
    from perf_recipes.runtime.trainer import training

    cfg.logger.timing_log_level = 0  # a rehearsal has no time to measure
    with training(cfg, backend) as trainer:
        for _ in range(sampling.steps_to_settle(cfg)):
            trainer.step()


@dataclass
class Case:
    line: str
    resolution: Resolution
    rules: set | None = None  # The impossibility rules that refuse it; empty if it is accepted.
    failure: str | None = None

    @property
    def cfg(self):
        return self.resolution.config

    @property
    def process(self):
        """Cases that agree on this share a warm process."""
        generation, variables = warm_process(self.cfg)
        return generation, *variables


def resolved_cases(lines):
    for line in lines:
        with contextlib.suppress(ConfigError):  # A flag and an override that disagree.
            yield Case(line, resolve_small(line))


def judged(found):
    """Those that are accepted or refused as impossible. A refusal by policy predicts nothing."""
    kept = []
    for case in found:
        findings = check(case.resolution)
        assert not findings.unchecked, findings.warnings
        case.rules = {error.rule for error in findings.errors if error.kind == "impossible"}
        kept += [case] * bool(case.rules or findings.ok)
    return kept


def cases(lines):
    return judged(resolved_cases(lines))


def rehearse_cases(found, at_once=2):
    """Set each case's `failure`, from its first rank and, if that steps in a pipeline, its last."""
    groups = defaultdict(list)
    for case in found:
        groups[case.process].append(case)
    for group in groups.values():
        for last in (False, True):
            todo = [c for c in group if not last or (not c.failure and c.cfg.model.pipeline_model_parallel_size > 1)]
            jobs = [Job(case.cfg, (case.cfg.target.num_gpus - 1) * last, build_and_step) for case in todo]
            for case, outcome in zip(todo, run_jobs(jobs, wheel.DEFAULT_VERSION, at_once) if jobs else [], strict=True):
                case.failure = outcome.message if isinstance(outcome, RehearsalError) else None


def disagreements(found):
    return [
        f"{case.line}: " + (f"accepted, but {case.failure}" if case.failure else f"runs despite {sorted(case.rules)}")
        for case in found
        if bool(case.rules) != bool(case.failure)
    ]
