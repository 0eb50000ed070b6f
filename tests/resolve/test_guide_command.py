"""The command of NVIDIA's DeepSeek-V3 WorkloadRun guide."""

import json

import pytest
from support.command_lines import resolved

from perf_recipes.checks import check, summary

COMMAND = """-a dummy -p dummy -m deepseek -s v3 -c bf16 -g {} -ng 64 -gn 4 -ms 50 -mb 1 -pp 1 -ep 64 --no-detach
    model.hidden_size=1024 model.kv_channels=64 model.pipeline_model_parallel_layout=null
    model.virtual_pipeline_model_parallel_size=null logger.log_throughput=true train.manual_gc=true
    train.manual_gc_interval=100"""
EXPORTED = {
    "TORCH_NCCL_AVOID_RECORD_STREAMS": "1",
    "TORCH_NCCL_HIGH_PRIORITY": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_NET_GDR_LEVEL": "PHB",
    "NVLINK_DOMAIN_SIZE": "72",
    "USE_MNNVL": "1",
    "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN": "64",
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    "NVTE_FWD_LAYERNORM_SM_MARGIN": "20",
    "NVTE_BWD_LAYERNORM_SM_MARGIN": "20",
}


def test_it_gives_the_guides_figures():
    resolution = resolved(COMMAND.format("gb300"), **EXPORTED)
    result = json.loads(json.dumps(summary(resolution, check(resolution, world_size=64))))
    cfg = result["config"]
    assert (result["ok"], result["errors"], result["warnings"]) == (True, [], [])
    assert cfg["train.global_batch_size"] == 512
    assert result["flops_per_token"] == 81_200_670_720
    assert round(result["parameters"] / 1e9, 1) == 100.4  # 98.7B, and the MTP layer
    assert cfg["optimizer.lr"] * 2 / cfg["scheduler.lr_warmup_iters"] == pytest.approx(6e-5)
    assert {"key": "train.global_batch_size", "from": 2048, "to": 512} in [
        {name: change[name] for name in ("key", "from", "to")} for change in result["adapted"]
    ]


def test_the_derived_environment_is_what_the_guide_exports():
    assert resolved(COMMAND.format("gb300")).config == resolved(COMMAND.format("gb300"), **EXPORTED).config


@pytest.mark.parametrize(("gpu", "batch", "domain"), [("gb200", 1024, None), ("b200", 1024, 8), ("h100", 1024, 8)])
def test_it_resolves_for_the_guides_other_gpus(gpu, batch, domain):
    resolution = resolved(COMMAND.format(gpu))
    assert check(resolution).errors == []
    assert resolution.config.train.global_batch_size == batch
    assert resolution.config.env_vars.get("NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN") == domain
