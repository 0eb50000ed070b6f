"""What is typed is kept; what is inherited follows it, with a reason."""

import shlex

import pytest
from support.command_lines import DEEPSEEK, DEEPSEEK_MX, LLAMA, LLAMA_FSDP, LLAMA_PIPELINE, NANO, SUPER, resolved

from perf_recipes.checks import check
from perf_recipes.config import padded_vocab_size
from perf_recipes.resolve import add_flags, apply_flags, apply_overrides, derive, parse_args, select_recipe
from perf_recipes.resolve.flags import Parser

LAYOUT = "model.pipeline_model_parallel_layout"
VP = "model.virtual_pipeline_model_parallel_size"
PATTERN = "model.hybrid_layer_pattern"
HYBRID_RANKS = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"
HSDP = "deepseek_v3_pretrain_256gpu_gb300_fp8mx_hsdp --num_layers 4"

CASES = {
    f"{HSDP} --hidden_size 1024": {"ddp.bucket_size": 129_280 * 1024},
    f"{HSDP} --hidden_size 2048 -tp 2": {"ddp.bucket_size": 129_280 * 1024},
    f"{HSDP} --hidden_size 1024 model.mtp_num_layers=0": {"ddp.bucket_size": 2**27},
    f"{HSDP} --hidden_size 1024 ddp.bucket_size=132382721": {"comm_overlap.overlap_moe_expert_parallel_comm": False},
    f"{HSDP} comm_overlap.overlap_grad_reduce=false": {"comm_overlap.overlap_moe_expert_parallel_comm": False},
    f"{HSDP} ddp.data_parallel_sharding_strategy=optim": {"ddp.outer_dp_sharding_strategy": "no_shard"},
    # 8 experts, each with 64 tokens padded to 256.
    f"{DEEPSEEK_MX} -sl 64 -mb 1 -ep 32": {"model.moe_expert_rank_capacity_factor": 4.0},
    f"{DEEPSEEK_MX} --cuda_graph_impl transformer_engine": {
        "model.cuda_graph_modules": ["attn", "moe_router", "moe_preprocess"]
    },
    f"{LLAMA_FSDP} ddp.grad_reduce_in_fp32=true": {"ddp.megatron_fsdp_main_grads_dtype": "float32"},
    "qwen3_30b_a3b_pretrain_8gpu_gb300_fp8mx -tp 2": {"model.tp_comm_bulk_wgrad": False},
    "qwen3_30b_a3b_pretrain_8gpu_gb300_fp8mx -tp 2 -mb 1 -sl 4224": {"comm_overlap.tp_comm_overlap": False},
    f"{DEEPSEEK} -pp 2 -vp 4": {LAYOUT: "Et*7|(t*8|)*6t*6mL"},
    f"{DEEPSEEK} -pp 1": {LAYOUT: None, VP: None, "model.overlap_p2p_comm": False, "ddp.align_param_gather": False},
    f"{DEEPSEEK} -vp None": {LAYOUT: "Et*15|(t*16|)*2t*14mL", "model.batch_p2p_comm": True},
    f"{DEEPSEEK} '{LAYOUT}=Et*8|(t*8|)*6t*5mL'": {VP: 2},
    f"{DEEPSEEK} \"{LAYOUT}='Et*16|(t*16|)*2,t*13mL'\"": {VP: None},
    f"{DEEPSEEK} --num_layers 9": {"model.moe_layer_freq": [0] * 3 + [1] * 6, VP: 2},
    f"{DEEPSEEK} -pp 1 model.num_layers=2": {"model.moe_layer_freq": [0, 1]},
    f"{DEEPSEEK} -pp 1 --first_k_dense_replace 1 model.num_layers=3": {"model.moe_layer_freq": [0, 1, 1]},
    f"{DEEPSEEK} model.num_attention_heads=16": {"model.num_query_groups": 16},
    f"{DEEPSEEK} -ep 32": {f"env_vars.{HYBRID_RANKS}": 32},
    f"{DEEPSEEK} -ng 512 -ep 128": {f"env_vars.{HYBRID_RANKS}": 64, "train.global_batch_size": 4096},
    f"{DEEPSEEK} -ng 512 -gb 2048": {"train.global_batch_size": 2048},
    f"{DEEPSEEK} --moe_flex_dispatcher_backend None": {
        "model.moe_token_dispatcher_type": "alltoall",
        "env_vars.USE_MNNVL": None,
    },
    f"{DEEPSEEK} --moe_a2a_overlap yes": {"model.delay_wgrad_compute": True},
    f"{DEEPSEEK} --cuda_graph_impl none": {"model.cuda_graph_modules": [], "rng.te_rng_tracker": False},
    f"{DEEPSEEK} -rl 2": {
        "model.recompute_granularity": "full",
        "model.recompute_method": "block",
        "model.recompute_modules": None,
    },
    f"{DEEPSEEK} --use_tokendrop true": {"model.moe_router_force_load_balancing": False},
    f"{DEEPSEEK} optimizer.use_precision_aware_optimizer=false": {"optimizer.exp_avg_dtype": "float32"},
    f"{DEEPSEEK_MX} -vp None": {
        "comm_overlap.overlap_moe_expert_parallel_comm": False,
        "ddp.delay_wgrad_compute": False,
    },
    f"{DEEPSEEK_MX} -sl 1024 mixed_precision.bf16=false": {"model.fp8": None, "ddp.fp8_param_gather": False},
    f"{DEEPSEEK_MX} mixed_precision.fp4=e2m1": {"model.fp8": None, "env_vars.NVTE_USE_FAST_MATH": 1},
    f"{DEEPSEEK_MX} --backend portable": {
        "mixed_precision.fp8": None,
        "model.moe_token_dispatcher_type": "alltoall",
        "model.cuda_graph_impl": "none",
        "comm_overlap.overlap_moe_expert_parallel_comm": True,
        "comm_overlap.overlap_grad_reduce": True,
        "env_vars.NVTE_NORM_FWD_USE_CUDNN": None,
    },
    LLAMA: {"optimizer.use_precision_aware_optimizer": True},
    f"{LLAMA} -ms 5": {"scheduler.lr_decay_iters": 5, "scheduler.lr_warmup_iters": 1},
    f"{LLAMA} -ms 1": {"scheduler.lr_warmup_iters": 0},
    f"{LLAMA} -ms 500": {"scheduler.lr_decay_iters": 500, "scheduler.lr_warmup_iters": 10},
    f"{LLAMA} -ms 5 --warmup_iters 10": {"scheduler.lr_decay_iters": 11},
    f"{LLAMA} --lr 1e-5": {"optimizer.min_lr": pytest.approx(1e-6)},
    f"{LLAMA} optimizer.weight_decay=0": {"scheduler.start_weight_decay": 0, "scheduler.end_weight_decay": 0},
    f"{LLAMA} -tp 2 model.sequence_parallel=false": {"model.sequence_parallel": False},
    f"{LLAMA} ddp.grad_reduce_in_fp32=true": {"mixed_precision.grad_reduce_in_fp32": True},
    f"{LLAMA} -sl 4096 dataset.seq_length=4096 -ms 9 -ms 20": {"model.seq_length": 4096, "train.train_iters": 20},
    f"{LLAMA} --cuda_graph_scope attn,mlp": {"model.cuda_graph_impl": "transformer_engine"},
    f"{LLAMA} --cuda_graph_impl local --cuda_graph_scope full_iteration": {"model.cuda_graph_impl": "full_iteration"},
    f"{LLAMA} --use_megatron_fsdp true --nccl_ub true": {
        "ddp.data_parallel_sharding_strategy": "optim_grads_params",
        "ddp.fsdp_manual_registration": True,
        "env_vars.NCCL_NVLS_ENABLE": 1,
        "env_vars.PYTORCH_CUDA_ALLOC_CONF": None,
    },
    f"{LLAMA} --deterministic": {"model.cross_entropy_loss_fusion": False, "env_vars.NCCL_ALGO": "Ring"},
    f"{LLAMA} +env_vars.A=true env_vars.B=a=b,c ~env_vars.NCCL_NVLS_ENABLE": {
        "env_vars.A": "true",
        "env_vars.B": "a=b,c",
        "env_vars.NCCL_NVLS_ENABLE": None,
    },
    f"{LLAMA} --dataset_paths a.txt b.txt rng.seed=7": {"dataset.paths": ["a.txt", "b.txt"], "dataset.kind": "text"},
    f"{LLAMA_FSDP} -mb 1 -ol 0": {"model.cpu_offloading": False},
    f"{LLAMA_PIPELINE} -tp 2": {"model.sequence_parallel": True, "model.tp_comm_overlap": True},
    f"{NANO} -tp 2": {"model.sequence_parallel": True, "model.expert_tensor_parallel_size": 1},
    f"{NANO} --num_layers 4": {PATTERN: "MEM*"},
    f"{NANO} '{PATTERN}=M*E-/*E'": {"model.num_layers": 4, "model.mtp_num_layers": 1},
    f"{NANO} -ng 16 -pp 2 -vp 2 --num_layers 6": {PATTERN: "ME|M|EM|*"},
    f"{SUPER} -ms 1000": {"scheduler.lr_wsd_decay_iters": 200},
}


@pytest.mark.parametrize("line", CASES)
def test_inherited_values_follow(line):
    resolution = resolved(line)
    assert {key: resolution.config.get(key) for key in CASES[line]} == CASES[line]
    assert check(resolution).errors == []
    before, after = resolution.original.flat(aliases=False), resolution.config.flat(aliases=False)
    untouched = resolved(resolution.original.target.recipe).config  # what differs from that is a change
    changed = {key for key in before if after.get(key) not in (before[key], untouched.get(key))}
    assert changed <= {change.key for change in resolution.adapted if change.why} | set(resolution.typed)


def test_an_exported_variable_wins_and_is_reported():
    resolution = resolved(DEEPSEEK, CUDA_DEVICE_MAX_CONNECTIONS="8", SOME_TOKEN="secret")
    assert [change.as_json() for change in resolution.adapted] == [
        {"key": "env_vars.CUDA_DEVICE_MAX_CONNECTIONS", "from": 32, "to": 8, "why": "exported in the shell"}
    ]
    assert "SOME_TOKEN" not in resolution.config.env_vars


def through_hook(line, hook):
    parser = Parser()
    add_flags(parser)
    args = parse_args(parser, shlex.split(line))
    resolution = apply_overrides(apply_flags(select_recipe(args), args), args.overrides)
    hook(resolution.config)
    return derive(resolution, environ={})


def test_what_a_hook_assigns_is_typed_and_is_followed():
    def hook(cfg):
        cfg.dataset.seq_length = 2048
        cfg.train.train_iters = 5
        cfg.env_vars["NCCL_NVLS_ENABLE"] = 1

    resolution = through_hook(f"{LLAMA} -ms 20 --proxy local", hook)
    cfg = resolution.config
    assert (cfg.model.seq_length, cfg.scheduler.lr_decay_iters, cfg.env_vars) == (2048, 5, {"NCCL_NVLS_ENABLE": 1})
    assert any("train.train_iters=5 after -ms 20" in note for note in resolution.notes)


def test_a_hook_that_restates_an_inherited_value_pins_it():
    resolution = through_hook(f"{NANO} -tp 2", lambda cfg: cfg.model.update(sequence_parallel=False))
    assert [error.keys[0] for error in check(resolution).errors] == ["model.sequence_parallel"]


@pytest.mark.parametrize(
    ("words", "rows"),
    [
        ("", 128256),
        ("-tp 8 -pp 4", 128256),
        ("model.should_pad_vocab=true", 128512),
        ("model.vocab_size=50257", 50688),
        ("model.make_vocab_size_divisible_by=1024", 131072),
    ],
)
def test_a_vocabulary_is_padded_only_where_its_shares_would_be_unaligned(words, rows):
    assert padded_vocab_size(resolved(f"llama3_70b_pretrain_64gpu_h100_fp8cs {words}").config) == rows
