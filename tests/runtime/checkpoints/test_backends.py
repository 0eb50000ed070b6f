"""A checkpoint of one backend must load in the other."""

import pytest
from support import checkpoint_keys
from support.command_lines import resolved
from support.rehearsals import shortened
from support.runs import trainer

from perf_recipes.config import parameter_count
from perf_recipes.rehearsal.processes import run_in_rehearsal

SMALL = "--proxy local -gb 4 -sl 32 --mode pretrain train.eval_iters=1"
sweep = pytest.mark.sweep


@pytest.mark.parametrize(
    "recipe",
    [
        "llama3_8b_pretrain_8gpu_gb300_bf16",
        "deepseek_v3_pretrain_256gpu_gb300_bf16",
        "deepseek_v3_pretrain_256gpu_gb300_bf16 model.mla_down_proj_fusion=true",
        "kimi_k2_pretrain_256gpu_gb300_bf16",
        "nemotron_3_super_pretrain_64gpu_gb300_bf16",
        "qwen3_30b_a3b_pretrain_8gpu_gb300_bf16",
        "gpt_oss_120b_pretrain_64gpu_gb300_bf16",
    ],
)
def test_both_backends_save_the_same_keys_and_shapes(recipe):
    with trainer(resolved(f"{recipe.split()[0]} {SMALL}").config) as started:
        portable = checkpoint_keys.shapes(started)
    cfg = resolved(f"{recipe} {SMALL} --backend nvidia --cuda_graph_impl none").config
    nvidia, steps = run_in_rehearsal(cfg, 0, checkpoint_keys.rehearsed)
    assert nvidia == portable
    assert "optimizer.state.exp_avg.embedding.word_embeddings.weight" in nvidia
    assert steps == {8}


@pytest.mark.parametrize(
    "line",
    [
        "llama3_70b_pretrain_64gpu_gb300_bf16 --num_layers 2 -ol 1 --hidden_size 1024",
        "llama3_70b_pretrain_64gpu_gb300_fp8cs --num_layers 2 -ol 1 --hidden_size 1024",
        *(
            pytest.param(line, marks=sweep)
            for line in (
                "deepseek_v3_pretrain_64gpu_gb300_bf16_fsdp --num_layers 4 --hidden_size 1024",
                "deepseek_v3_pretrain_64gpu_gb300_fp8mx_fsdp --num_layers 4 --hidden_size 1024",
                "deepseek_v3_pretrain_256gpu_gb300_fp8mx_hsdp --num_layers 4",
                "nemotron_3_5_lightning_pretrain_8gpu_gb300_fp8mx_fsdp --num_layers 6 --hidden_size 1024",
            )
        ),
    ],
)
def test_the_nvidia_backend_restores_and_saves_only_its_share_under_fsdp(line):
    cfg = shortened(f"{line} --save_interval 5").config
    shapes, steps, read, written = run_in_rehearsal(cfg, 0, checkpoint_keys.rehearsed_fsdp)
    assert steps == {9}
    assert written == read * 4 // 3  # the weights are written beside the optimizer's three tensors
    assert read // 3 == pytest.approx(parameter_count(cfg) / cfg.target.num_gpus, rel=0.5)
    for key, shape in shapes.items():
        if not key.startswith("optimizer.") and "expert_bias" not in key:
            assert shapes[f"optimizer.state.exp_avg_sq.{key}"] == shape
