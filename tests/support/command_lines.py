"""Resolve a command line written as one string, with nothing exported unless a test says so."""

import shlex

from perf_recipes.resolve import resolve

DEEPSEEK = "deepseek_v3_pretrain_256gpu_gb300_bf16"
DEEPSEEK_MX = "deepseek_v3_pretrain_256gpu_gb300_fp8mx"
LLAMA = "llama3_8b_pretrain_8gpu_gb300_bf16"
LLAMA_PIPELINE = "llama3_70b_pretrain_64gpu_gb300_fp8mx"
LLAMA_FSDP = "llama3_70b_pretrain_64gpu_gb300_bf16"
NANO = "nemotron_3_nano_pretrain_8gpu_b200_bf16"
SUPER = "nemotron_3_super_pretrain_64gpu_b200_bf16"


def resolved(line, **environ):
    return resolve(shlex.split(line), environ=environ)
