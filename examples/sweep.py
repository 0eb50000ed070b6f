"""Predict a recipe's speed and memory over GPUs, precisions and sequence lengths. Needs no torch.

python examples/sweep.py
"""

from itertools import product

from perf_recipes import ConfigError, plan
from perf_recipes.llama import llama3_8b_pretrain_8gpu_h100_bf16_config

print("GPU    precision  sequence  predicted tokens/s/GPU  memory")
for gpu, precision, length in product(["a100", "h100", "h200", "b200"], ["bf16", "fp8_cs"], [8192, 32768]):
    cfg = llama3_8b_pretrain_8gpu_h100_bf16_config()
    cfg.target.gpu = gpu
    cfg.mixed_precision = precision
    cfg.model.seq_length = length
    try:
        found = plan(cfg)
        outcome = f"{found.tokens_per_s_per_gpu:22,.0f}  {found.memory.verdict}"
    except ConfigError as error:
        outcome = f"refused: {error}"
    print(f"{gpu:6} {precision:10} {length:8}  {outcome}")
