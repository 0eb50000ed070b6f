import gzip

import pytest
from support.command_lines import DEEPSEEK, LLAMA, LLAMA_FSDP, LLAMA_PIPELINE, NANO, SUPER, resolved

from perf_recipes.checks import check

LAYOUT = "model.pipeline_model_parallel_layout"
PATTERN = "model.hybrid_layer_pattern"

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
    f"{LLAMA} -vp 2": ("there is no pipeline to interleave", "-vp None"),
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
    f"{NANO} --moe_a2a_overlap true": ("needs a transformer", "--moe_a2a_overlap false"),
    f"{LLAMA} model.tp_comm_overlap=true": ("overlaps sequence parallelism's collectives", "-tp 2"),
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
        ("", "is a folder"),
        ("archive", "not UTF-8"),
        ("wide", "not UTF-8"),
    ],
)
def test_an_unusable_data_file_stops_only_a_run(tmp_path, name, fault):
    for file, content in FILES.items():
        (tmp_path / file).write_bytes(content)
    resolution = resolved(f"{LLAMA} --data text --dataset_paths {tmp_path / 'good'} {tmp_path / name}")
    (warning,), (error,) = check(resolution).warnings, check(resolution, running=True).errors
    assert check(resolution).ok
    assert fault in warning.message
    assert fault in error.message


@pytest.mark.parametrize(
    ("line", "key"),
    [
        (f"{DEEPSEEK} -sl 128 --dataset_paths {__file__}", "model.moe_router_force_load_balancing"),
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
