"""Seeded random command lines: nothing typed is replaced, and Megatron-Core accepts what the checks accept."""

import random

import pytest
from support.command_lines import DEEPSEEK_MX, LLAMA_FSDP, LLAMA_PIPELINE, NANO, SUPER

from perf_recipes.catalog import load_recipe
from perf_recipes.checks import check, summary
from perf_recipes.resolve import Resolution, derive
from perf_recipes.runtime import megatron_config

CHOICES = {
    "target.num_gpus": [8, 48, 64, 512],
    "model.tensor_model_parallel_size": [1, 2, 3, 8],
    "model.pipeline_model_parallel_size": [1, 2, 3, 4],
    "model.virtual_pipeline_model_parallel_size": [None, 2, 3],
    "model.expert_model_parallel_size": [1, 2, 8],
    "model.sequence_parallel": [False, True],
    "model.overlap_p2p_comm": [False, True],
    "model.num_layers": [1, 3, 8, 13],
    "model.num_attention_heads": [6, 16],
    "model.mtp_num_layers": [0, 1, 2],
    "model.recompute_granularity": [None, "full", "selective"],
    "model.recompute_modules": [["mlp"], ["moe"], ["mla_up_proj"]],
    "model.recompute_num_layers": [None, 1],
    "model.moe_shared_expert_overlap": [False, True],
    "model.num_layers_in_first_pipeline_stage": [2],
    "model.account_for_loss_in_pipeline_split": [True],
    "mixed_precision.bf16": [False, True],
    "comm_overlap.overlap_moe_expert_parallel_comm": [False, True],
    "optimizer.use_distributed_optimizer": [False, True],
    "train.micro_batch_size": [1, 2, 3],
    "train.train_iters": [1, 7, 500],
}


@pytest.mark.sweep(but=["deepseek", "nemotron_3_nano", "llama3_70b_pretrain_64gpu_gb300_fp"])
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("recipe", [DEEPSEEK_MX, LLAMA_FSDP, LLAMA_PIPELINE, NANO, SUPER])
def test_random_overrides(recipe):
    rng, accepted = random.Random(recipe), 0
    for _ in range(60):
        typed = {key: rng.choice(CHOICES[key]) for key in rng.sample(sorted(CHOICES), rng.randint(1, 4))}
        resolution = Resolution(load_recipe(recipe))
        for key, value in {"target.backend": "portable", **typed}.items():
            resolution.set_typed(key, value)
        cfg = derive(resolution, environ={}).config
        assert {key: cfg.get(key) for key in typed} == typed
        if summary(resolution, check(resolution))["ok"]:
            accepted += 1
            print(typed)  # Shown if Megatron-Core objects.
            megatron_config.transformer_config(cfg)
            megatron_config.ddp_config(cfg)
            megatron_config.optimizer_config(cfg)
    assert 15 <= accepted <= 55
