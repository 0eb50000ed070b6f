"""A checkpoint of one backend must load in the other."""

import pytest
from support import checkpoint_keys
from support.command_lines import resolved
from support.runs import trainer

from perf_recipes.rehearsal.processes import run_in_rehearsal

SMALL = "--proxy local -gb 4 -sl 32 --mode pretrain train.eval_iters=1"


@pytest.mark.parametrize(
    "recipe",
    [
        "llama3_8b_pretrain_8gpu_gb300_bf16",
        "deepseek_v3_pretrain_256gpu_gb300_bf16",
        "nemotron_3_super_pretrain_64gpu_gb300_bf16",
        "qwen3_30b_a3b_pretrain_8gpu_gb300_bf16",
        "gpt_oss_120b_pretrain_64gpu_gb300_bf16",
    ],
)
def test_both_backends_save_the_same_keys_and_shapes(recipe):
    with trainer(resolved(f"{recipe} {SMALL}").config) as started:
        portable = checkpoint_keys.shapes(started)
    cfg = resolved(f"{recipe} {SMALL} --backend nvidia --cuda_graph_impl none").config
    nvidia, steps = run_in_rehearsal(cfg, 0, checkpoint_keys.rehearsed)
    assert nvidia == portable
    assert "optimizer.state.exp_avg.embedding.word_embeddings.weight" in nvidia
    assert steps == {8}
