"""The checks against the real libraries: seeded random overrides on small models, each rehearsed.

What `check` accepts must build and step. What it refuses as impossible must raise. Run it all with `make differential`.
"""

import random
import shlex
from collections import defaultdict
from dataclasses import dataclass

from perf_recipes import ConfigError, tuning
from perf_recipes.checks import check
from perf_recipes.config import GPUS, data_parallel_size
from perf_recipes.rehearsal import sampling, wheel
from perf_recipes.rehearsal.processes import Job, RehearsalError, run_jobs
from perf_recipes.resolve import Resolution, add_flags, apply_flags, apply_overrides, derive, parse_args, select_recipe
from perf_recipes.resolve.flags import Parser
from perf_recipes.rules import IMPOSSIBLE
from support.command_lines import DEEPSEEK, DEEPSEEK_MX, LLAMA, LLAMA_PIPELINE, NANO, SUPER
from support.mistakes import FP8, GPT_OSS, H100, LAYOUT, MISTAKES, MXFP8, PATTERN, QWEN, QWEN_MX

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
}
TRIGGERS = {rule: line for rule, line in TRIGGERS.items() if rule in IMPOSSIBLE}
CHOICES = {
    "target.num_gpus": "4 8 12 16",
    "model.tensor_model_parallel_size": "1 2 2 3 4",
    "model.pipeline_model_parallel_size": "1 2 2 3",
    "model.virtual_pipeline_model_parallel_size": "null 2",
    "model.context_parallel_size": "1 2",
    "model.expert_model_parallel_size": "1 2 4 8",
    "model.expert_tensor_parallel_size": "1 2",
    "model.sequence_parallel": "true false",
    "model.num_layers": "2 3 4 5",
    "model.hidden_size": "128 264 384",
    "model.ffn_hidden_size": "256 328",
    "model.seq_length": "128 250 384",
    "model.num_attention_heads": "4 6 16",
    "model.num_query_groups": "1 2 3",
    "model.num_moe_experts": "8 12 32",
    "model.moe_ffn_hidden_size": "128 200",
    "model.moe_router_topk": "1 2 4 6",
    "model.mtp_num_layers": "0 1 2",
    "model.mamba_num_groups": "1 2 3",
    "model.share_embeddings_and_output_weights": "true",
    "model.qk_layernorm": "true false",
    "model.normalization": "LayerNorm",
    "model.hidden_dropout": "0.1",
    "model.recompute_granularity": "null full selective",
    "model.recompute_modules": "[mlp] [moe] [moe_act] [layernorm] [mla_up_proj] [core_attn] [shared_experts]",
    "model.cpu_offloading_num_layers": "1",
    "model.cuda_graph_impl": "none none transformer_engine full_iteration",
    "model.cuda_graph_modules": "[attn] [attn,mlp] [moe_router] [moe_preprocess] [moe]",
    "model.moe_flex_dispatcher_backend": "null hybridep ncclep",
    "model.moe_shared_expert_overlap": "true",
    "model.moe_router_fusion": "true false",
    "model.moe_permute_fusion": "true false",
    "model.moe_router_force_load_balancing": "false",
    "model.bias_activation_fusion": "true false",
    "model.apply_rope_fusion": "true false",
    "model.cross_entropy_loss_fusion": "false",
    "model.gradient_accumulation_fusion": "false",
    "model.calculate_per_token_loss": "true",
    "model.overlap_p2p_comm": "true false",
    "mixed_precision.fp8": "null e4m3",
    "mixed_precision.fp8_param_gather": "true false",
    "comm_overlap.overlap_moe_expert_parallel_comm": "true false",
    "comm_overlap.delay_wgrad_compute": "true false",
    "comm_overlap.overlap_grad_reduce": "false",
    "comm_overlap.overlap_param_gather": "false",
    "ddp.grad_reduce_in_fp32": "true",
    "ddp.use_megatron_fsdp": "true",
    "optimizer.use_distributed_optimizer": "false",
    "optimizer.use_precision_aware_optimizer": "true false",
    "optimizer.lr": "1e-6 1e-2",
    "train.micro_batch_size": "1 2 3",
    "train.global_batch_size": "8 12 16",
    "train.train_iters": "5 500",
}
# The job's own size, and text that cannot be parsed, are not things that a rehearsed rank can be given.
NOT_REHEARSED = {"world-size", "layout-syntax"}


def command_lines(count, seed=0):
    """Each rule's trigger alone; then recipes with random overrides, a third of them on top of a trigger."""
    rng, lines = random.Random(seed), dict.fromkeys(TRIGGERS.values())
    while len(lines) < count:
        start = rng.choice(list(TRIGGERS.values())) if rng.random() < 1 / 3 else rng.choice(RECIPES)
        keys = rng.sample(sorted(CHOICES), rng.randint(1, 3))
        lines[" ".join([start, *(f"{key}={rng.choice(CHOICES[key].split())}" for key in keys)])] = None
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

    with training(cfg, backend) as trainer:
        for _ in range(sampling.steps_to_settle(cfg)):
            trainer.step()


@dataclass
class Case:
    line: str
    cfg: object
    rules: set  # The impossibility rules that refuse it; empty if it is accepted.
    failure: str | None = None

    @property
    def process(self):
        """Cases that agree on this share a warm process."""
        variables = sorted((name, str(value)) for name, value in self.cfg.env_vars.items() if name.startswith("NVTE_"))
        on_import = [pair for pair in variables if "NORM" not in pair[0] and "NONDETERMINISTIC" not in pair[0]]
        return GPUS[self.cfg.target.gpu].compute_capability[0], *on_import


def cases(lines):
    """Those of the lines that are accepted or refused as impossible. A refusal by policy predicts nothing."""
    found = []
    for line in lines:
        try:
            resolution = resolve_small(line)
        except ConfigError:  # A flag and an override that disagree.
            continue
        errors = check(resolution).errors
        if (rules := {error.rule for error in errors if error.kind == "impossible"}) or not errors:
            found.append(Case(line, resolution.config, rules))
    return found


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
