import gzip

import pytest
from support.command_lines import DEEPSEEK, DEEPSEEK_MX, LLAMA, LLAMA_FSDP, LLAMA_PIPELINE, NANO, SUPER, resolved

from perf_recipes import ConfigError
from perf_recipes.checks import check
from perf_recipes.cli import main

LAYOUT = "model.pipeline_model_parallel_layout"
PATTERN = "model.hybrid_layer_pattern"
SAFE_LOSS = "model.cross_entropy_fusion_impl=native"

# A command line with one mistake: what its error says, and what to add to the line to follow that advice.
CASES = {
    f"{LLAMA} -gb 100 -mb 1": (
        "not a multiple of 8 (train.micro_batch_size=1 x data parallel 8). Try 96 or 104",
        "-gb 96",
    ),
    f"{LLAMA_PIPELINE} -gb 32": ("gives each rank 2 microbatches", "-gb 64"),
    f"{LLAMA_PIPELINE} -sl 1024 -ng 6": ("needs a multiple of 4 GPUs, and the job has 6. Try -ng 4 or 8", "-ng 8"),
    f"{DEEPSEEK} -ng 128": ("model.expert_model_parallel_size=64 x model.pipeline_model_parallel_size=4", "-ng 256"),
    f"{LLAMA} -ng 12 -gn 8": ("not a whole number of nodes", "-gn 4"),
    f"{LLAMA} -cp 2 -sl 8190": ("Try 8188 or 8192", "-sl 8188"),
    f"{LLAMA} -tp 2 -sl 8191": ("Try 8190 or 8192", "-sl 8190"),
    f"{LLAMA} model.num_query_groups=5": ("model.num_attention_heads=32 is not a multiple", "model.num_query_groups=4"),
    f"{LLAMA} -tp 2 model.ffn_hidden_size=101": ("Try 100 or 102", "model.ffn_hidden_size=102"),
    f"{LLAMA} model.kv_channels=33": ("is odd", "model.kv_channels=34"),
    f"{LLAMA} -ep 2": ("the model has no experts", "-ep 1"),
    f"{LLAMA} -vp 2": ("interleaving requires pipeline parallelism", "-vp None"),
    f"{LLAMA} -pp 8 --num_layers 4": ("Use fewer stages, or 8 layers", "--num_layers 8"),
    f"{LLAMA} -mb 1 model.num_layers_in_last_pipeline_stage=1": ("Leave out model.num_layers_in_last", "-pp 2"),
    f"{DEEPSEEK} {LAYOUT}=null": (f"Try {LAYOUT}=Et*3|(t*4|)*14ttmL", f"'{LAYOUT}=Et*3|(t*4|)*14ttmL'"),
    f"{DEEPSEEK} -vp 4 '{LAYOUT}=Et*8|(t*8|)*6t*5mL'": ("has 8 stages", "-vp 2"),
    f"{DEEPSEEK} '{LAYOUT}=Et*8|(t*8|)*6t*4mL'": ("has 60 decoder layers", "--num_layers 60"),
    f"{DEEPSEEK} '{LAYOUT}=Et*8|(t*8|)*6t*5L'": ("has 0 MTP layers", "model.mtp_num_layers=0"),
    f"{DEEPSEEK} '{LAYOUT}=t*8|(t*8|)*6t*5mL'": ("must run from E", f"'{LAYOUT}=Et*8|(t*8|)*6t*5mL'"),
    f"{DEEPSEEK} model.moe_layer_freq=[0,1]": ("has 2 entries", "-pp 1 --num_layers 2"),
    f"{DEEPSEEK} model.num_query_groups=8": ("a key-value head for each", "model.num_query_groups=128"),
    f"{DEEPSEEK} --num_moe_experts 96": ("Try 64 or 128", "--num_moe_experts 128"),
    f"{DEEPSEEK} -ep 8 --num_moe_experts 8": ("Try 16 experts", "--num_moe_experts 16"),
    f"{DEEPSEEK} model.moe_router_num_groups=2": ("needs at least as many groups", "model.moe_router_group_topk=2"),
    f"{DEEPSEEK} -tp 2 model.sequence_parallel=false": (
        "Try model.sequence_parallel=true",
        "model.sequence_parallel=true",
    ),
    f"{DEEPSEEK} --backend portable -tp 2 -ep 1 model.num_moe_experts=null model.sequence_parallel=false": (
        "latent attention",
        "model.sequence_parallel=true",
    ),
    f"{SUPER} --num_moe_experts 16": ("model.moe_router_topk=22 is more than", "model.moe_router_topk=4"),
    f"{NANO} -tp 2 model.mamba_num_groups=1": (
        "model.mamba_num_groups=1 is not a multiple",
        "model.mamba_num_groups=2",
    ),
    f"{NANO} {PATTERN}=MXE": ("must be made of M", f"{PATTERN}=M-E"),
    f"{NANO} {PATTERN}=ME --num_layers 3": ("has 2 layers", "--num_layers 2"),
    f"{NANO} -ng 16 -pp 2 {PATTERN}=MEM": (f"Try {PATTERN}=ME|M", f"'{PATTERN}=ME|M'"),
    f"{NANO} model.mtp_num_layers=1": ("mtp_hybrid_override_pattern=null", "model.mtp_hybrid_override_pattern=*E"),
    f"{NANO} --moe_a2a_overlap true": ("does not support hybrid models", "--moe_a2a_overlap false"),
    f"{LLAMA} model.tp_comm_overlap=true": ("it requires sequence parallelism", "-tp 2"),
    f"{LLAMA} --proxy local --cuda_graph_scope full_iteration": ("has no CUDA graphs", "--cuda_graph_scope ''"),
    f"{LLAMA} --backend portable mixed_precision.fp8=e4m3": ("does not quantize", "--backend nvidia"),
    f"{DEEPSEEK} -pp 2 -vp 2 '{LAYOUT}=Et*20|t*20|t*21m|L'": (
        "MTP in a later chunk of the first pipeline rank",
        f"'{LAYOUT}=Et*20|t*20|t*21|mL'",
    ),
    f"{LLAMA} --min_lr 1": ("is more than optimizer.lr", "--lr 1"),
    f"{LLAMA} --warmup_iters 9 scheduler.lr_decay_iters=9": ("Shorten the warm-up", "--warmup_iters 8"),
    f"{LLAMA} --data text": ("needs files", "--dataset_paths a.txt"),
    f"{LLAMA} --dataset_paths a.txt --vocab_size 100": ("too small for text", "--vocab_size 256"),
}


@pytest.mark.parametrize("line", CASES)
def test_a_mistake_gives_one_error_whose_fix_passes(line):
    message, fix = CASES[line]
    (error,) = check(resolved(line)).errors
    assert message in error.message
    assert check(resolved(f"{line} {fix}")).errors == []


def test_every_problem_is_reported_at_once_and_nothing_is_edited():
    resolution = resolved(f"{LLAMA} -gb 100 model.num_query_groups=5 --min_lr 1")
    before = resolution.config.copy()
    errors = check(resolution, world_size=4).errors
    assert [error.keys[0] for error in errors] == [
        "target.num_gpus",
        "train.global_batch_size",
        "model.num_attention_heads",
        "optimizer.min_lr",
    ]
    assert resolution.config == before


FILES = {
    "good": ("€" * 30000).encode(),  # The 64 KiB that are inspected end inside a character.
    "empty": b"",
    "archive": gzip.compress(b"text"),
    "wide": "text".encode("utf-16-le"),
}


def test_text_must_fill_one_sample(tmp_path):
    (tmp_path / "a").write_text("x" * 8)
    line = f"{LLAMA} --dataset_paths {tmp_path / 'a'}"
    assert check(resolved(f"{line} -sl 7"), running=True).ok
    (error,) = check(resolved(f"{line} -sl 8"), running=True).errors
    assert "has 8 bytes" in error.message


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("absent", "does not exist"),
        ("empty", "is empty"),
        ("", "is a directory"),
        ("archive", "not UTF-8"),
        ("wide", "not UTF-8"),
    ],
)
def test_an_unusable_data_file_stops_only_a_run(tmp_path, name, fault):
    for file, content in FILES.items():
        (tmp_path / file).write_bytes(content)
    resolution = resolved(f"{LLAMA} {SAFE_LOSS} --data text --dataset_paths {tmp_path / 'good'} {tmp_path / name}")
    (warning,), (error,) = check(resolution).warnings, check(resolution, running=True).errors
    assert check(resolution).ok
    assert fault in warning.message
    assert fault in error.message


@pytest.mark.parametrize(
    ("line", "key"),
    [
        (f"{DEEPSEEK} {SAFE_LOSS} -sl 128 --dataset_paths {__file__}", "model.moe_router_force_load_balancing"),
        (f"{LLAMA} model.q_lora_rank=8", "model.q_lora_rank"),
        (f"{LLAMA} model.moe_router_topk=4", "model.moe_router_topk"),
    ],
)
def test_warnings(line, key):
    findings = check(resolved(line))
    assert findings.ok
    assert [warning.keys[0] for warning in findings.warnings] == [key]


@pytest.mark.parametrize("override", ["env_vars.NCCL_NVLS_ENABLE=1", "~env_vars.NCCL_NVLS_ENABLE"])
def test_a_variable_typed_one_way_and_exported_another_is_refused(override):
    (error,) = check(resolved(f"{LLAMA} {override}", NCCL_NVLS_ENABLE="0")).errors
    assert error.keys == ("env_vars.NCCL_NVLS_ENABLE",)


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        (f"{DEEPSEEK} -ep 32", "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN", "64"),
        (DEEPSEEK, "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN", "all"),
        (LLAMA_FSDP, "CUDA_DEVICE_MAX_CONNECTIONS", "1"),
        (DEEPSEEK, "NCCL_GRAPH_REGISTER", "1"),
    ],
)
def test_an_exported_variable_that_contradicts_the_config_is_refused(line, name, value):
    (error,) = check(resolved(line, **{name: value})).errors
    assert error.keys[0] == f"env_vars.{name}"
    assert check(resolved(f"{line} --backend portable", **{name: value})).ok


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        (DEEPSEEK_MX, "CUDA_DEVICE_MAX_CONNECTIONS", "1"),
        (DEEPSEEK_MX, "NVTE_CUTEDSL_FUSED_GROUPED_MLP", "0"),
        (LLAMA, "CUDA_LAUNCH_BLOCKING", "1"),
        (LLAMA, "TORCH_NCCL_BLOCKING_WAIT", "1"),
        (f"{LLAMA} --nccl_ub true", "NCCL_NVLS_ENABLE", "0"),
    ],
)
def test_an_exported_variable_that_defeats_a_feature_is_warned_of(line, name, value):
    def slow(**exported):
        return [one.keys[0] for one in check(resolved(line, **exported)).warnings if one.rule == "slow-environment"]

    assert (slow(), slow(**{name: value})) == ([], [f"env_vars.{name}"])


@pytest.mark.parametrize(
    ("line", "override", "completed"),
    [
        (LLAMA, "model.rope_scaling_factor=4", "model.rope_scaling=true"),
        (LLAMA, "model.window_attn_skip_freq=2", "model.window_size=[127,0]"),
        (
            LLAMA,
            "model.yarn_beta_fast=16",
            "model.position_embedding_type=yarn model.yarn_original_max_position_embeddings=8",
        ),
        (LLAMA, "scheduler.lr_wsd_decay_iters=5", "scheduler.lr_decay_style=WSD"),
        (LLAMA, "mixed_precision.fp8_recipe=mxfp8", "mixed_precision.fp8=e4m3"),
        (LLAMA, "model.mup_base_hidden_size=256", "model.use_mup=true"),
        (LLAMA, "model.cpu_offloading=true", "-ol 2"),
        (LLAMA, "model.recompute_modules=[moe]", "model.recompute_modules=[mlp]"),
        (NANO, "model.moe_aux_loss_coeff=0", "model.moe_router_load_balancing_type=none"),
    ],
)
def test_a_setting_that_would_do_nothing_is_warned_of_until_it_would(line, override, completed):
    def idle(words):
        warnings = check(resolved(f"{line} {words}"), ask_megatron=False).warnings
        return [one for one in warnings if one.rule in ("unused-setting", "idle-feature")]

    (warning,) = idle(override)
    assert override.partition("=")[0] in warning.keys
    assert idle(f"{override} {completed}") == []


def test_a_refusal_names_the_first_cause():
    findings = check(resolved(f"{LLAMA_PIPELINE} -ol 4"))
    (error,) = findings.errors
    assert "cannot be used with model.pipeline_model_parallel_size=4" in error.message
    assert "layer offloading does not support pipeline parallelism" in error.message
    assert [warning for warning in findings.warnings if warning.keys[0] == error.keys[0]] == []


@pytest.mark.parametrize("words", ["dataset.blend_per_split=[a]", "--dataset_root a"])
def test_another_way_to_name_data_is_answered_with_ours(words):
    with pytest.raises(ConfigError, match="--dataset_paths"):
        resolved(f"{LLAMA} {words}")


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("", 0, ""),
        ("--image nvcr.io/nvidia/nemo:26.06.01", 0, ""),
        ("--mode pretrain", 0, "can make training unstable before Transformer Engine 2.19"),
        ("--mode pretrain --image nvcr.io/nvidia/nemo:26.10.00", 0, ""),
        ("--mode pretrain --image nvcr.io/nvidia/nemo:26.06.01", 2, "model.cross_entropy_fusion_impl=native"),
        (f"--mode pretrain --image nvcr.io/nvidia/nemo:26.06.01 {SAFE_LOSS}", 0, ""),
    ],
)
def test_an_unsafe_kernel_matters_only_for_real_training_on_an_older_library(words, status, said, capsys):
    assert main(["check", LLAMA, *words.split()]) == status
    err = capsys.readouterr().err
    assert said in err if said else "cross_entropy" not in err


def test_the_recipes_value_gives_way_before_one_that_follows_a_flag():
    resolution = resolved("qwen3_30b_a3b_pretrain_8gpu_b200_bf16 -ol 2")
    model = resolution.config.model
    assert (model.cpu_offloading, resolution.original.model.cuda_graph_impl, model.cuda_graph_impl) == (
        True,
        "transformer_engine",
        "none",
    )
    (error,) = check(resolved(f"{NANO} -ol 2")).errors
    assert "hybrid models do not support layer offloading" in error.message


@pytest.mark.parametrize(
    ("words", "modules"),
    [
        ("model.qk_clip=true --cuda_graph_impl none", []),
        (
            "model.qk_clip=true model.moe_token_dispatcher_type=alltoall model.moe_shared_expert_overlap=true",
            ["moe_router"],
        ),
    ],
)
def test_an_inherited_list_gives_way_to_several_rules_in_turn(words, modules):
    resolution = resolved(f"{DEEPSEEK} {words}")
    assert resolution.config.model.cuda_graph_modules == modules
    assert [error for error in check(resolution, ask_megatron=False).errors if "memory" not in error.rule] == []
