"""An import into Transformer Engine's modules, rehearsed: every parameter finds its tensors, whatever the fusions."""

import torch
from support.rehearsals import shortened
from support.transformers_models import transformers_model
from support.transformers_runs import import_in_rehearsal

from perf_recipes.rehearsal.processes import run_in_rehearsal

SMALL = "--num_layers 2 --hidden_size 256 --vocab_size 1280 model.ffn_hidden_size=256"
DEEPSEEK = (
    f"deepseek_v3_pretrain_4gpu_vrnvl72_fp8mx_proxy {SMALL} model.moe_layer_freq=[0,1] model.num_attention_heads=4 "
    "model.num_moe_experts=32 model.moe_ffn_hidden_size=256 model.moe_shared_expert_intermediate_size=256"
)


def test_fused_and_quantized_modules_are_all_filled(tmp_path):
    cfg = shortened(f"{DEEPSEEK} model.mla_down_proj_fusion=true").config
    transformers_model(cfg).to(torch.bfloat16).save_pretrained(tmp_path)
    cfg.checkpoint.pretrained_checkpoint = str(tmp_path)
    parameters, filled = run_in_rehearsal(cfg, 0, import_in_rehearsal)
    assert any("linear_qkv_down_proj" in name for name in filled)
    assert filled == [name for name in parameters if ".mtp." not in name]
