"""Values to try for every key, as they are written in an override: from its type, or by hand where that says little."""

import functools
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from perf_recipes.config import ConfigContainer
from perf_recipes.config.container import annotation_of, canonical_key, known_keys
from perf_recipes.config.standing import IGNORED, PASSED_ON
from perf_recipes.config.values import show

# These choose the recipe, the machine or the backend, or name something outside the config.
_LEFT_OUT = """target.recipe target.gpu target.backend target.proxy model.hf_model_id model.hf_model_revision
    dataset.kind dataset.paths dataset.weights checkpoint.load checkpoint.pretrained_checkpoint
    model.config_logger_dir optimizer.config_logger_dir"""
_BY_HAND = {
    "target.num_gpus": "4 8 12 16",
    "target.gpus_per_node": "2 4 8",
    "model.tensor_model_parallel_size": "1 2 2 3 4",
    "model.pipeline_model_parallel_size": "1 2 2 3",
    "model.virtual_pipeline_model_parallel_size": "null 2",
    "model.context_parallel_size": "1 2",
    "model.expert_model_parallel_size": "1 2 4 8",
    "model.expert_tensor_parallel_size": "1 2",
    "model.num_layers": "2 3 4 5",
    "model.hidden_size": "128 264 384",
    "model.ffn_hidden_size": "256 328",
    "model.seq_length": "128 250 384",
    "model.vocab_size": "512 1000 1027",
    "model.make_vocab_size_divisible_by": "1 64 100",
    "model.num_attention_heads": "4 6 16",
    "model.num_query_groups": "1 2 3",
    "model.kv_channels": "32 33 64 96 256",
    "model.q_lora_rank": "null 96 128",
    "model.kv_lora_rank": "72 128",
    "model.qk_head_dim": "64 96",
    "model.qk_pos_emb_head_dim": "32 33",
    "model.v_head_dim": "64 192",
    "model.window_size": "null [63,0] [7,7]",
    "model.window_attn_skip_freq": "null 2 [1,0]",
    "model.rotary_base": "500 1000000",
    "model.rotary_percent": "0.25 0.5 1.0",
    "model.original_max_position_embeddings": "128 8192",
    "model.yarn_original_max_position_embeddings": "null 128",
    "model.num_moe_experts": "null 8 12 32",
    "model.moe_layer_freq": "1 2 [0,1]",
    "model.moe_ffn_hidden_size": "null 128 200",
    "model.moe_shared_expert_intermediate_size": "null 128 200",
    "model.moe_latent_size": "null 128 200",
    "model.moe_router_topk": "1 2 4 6",
    "model.moe_flex_dispatcher_num_sms": "null 16 32",
    "model.moe_hybridep_num_sms_preprocessing": "32 108",
    "model.moe_expert_capacity_factor": "null 1.0 1.5",
    "model.moe_expert_rank_capacity_factor": "null 2.0 4.0",
    "model.moe_mlp_glu_interleave_size": "null 32",
    "model.mtp_num_layers": "0 1 2",
    "model.mtp_hybrid_override_pattern": "null *E M-",
    "model.hybrid_layer_pattern": "M*E *- M-M",
    "model.mamba_num_groups": "1 2 3",
    "model.mamba_num_heads": "null 16 30",
    "model.mamba_head_dim": "32 64",
    "model.mamba_state_dim": "64 128",
    "model.pipeline_model_parallel_layout": "null Et|tL Ett|ttL",
    "model.quant_recipe": "null {*.linear_qkv:bf16} {*.linear_fc1:mxfp8}",
    "model.activation_func_clamp_value": "null 0 7.0",
    "model.min_offloaded_tensor_size": "0 1024",
    "model.cuda_graph_modules": "[] [attn] [attn,mlp] [moe_router] [moe_preprocess] [moe] [mamba] [full_iteration]",
    "comm_overlap.tp_comm_overlap_cfg": "null {proj_fprop:{method:pipeline}} {proj:{method:ring}}",
    # A rehearsal has no stand-in for FlashAttention, Liger's kernels or DeepEP 2.
    "model.attention_backend": "auto fused unfused local",
    "model.cross_entropy_fusion_impl": "native te",
    "model.moe_flex_dispatcher_backend": "null deepep hybridep ncclep",
    "ddp.bucket_size": "null 100000",
    "ddp.suggested_communication_unit_size": "null 100000",
    "optimizer.lr": "1e-6 1e-2",
    "optimizer.min_lr": "0 1e-7 1e-2",
    "train.micro_batch_size": "1 2 3",
    "train.global_batch_size": "8 12 16",
    "train.train_iters": "5 500",
    "dataset.split": "90,10 100",
    "dist.high_priority_stream_groups": "[ep] [tp,dp]",
}

KEYS = sorted({canonical_key(key) for key in known_keys()} - set(_LEFT_OUT.split()))
OUR_KEYS = [key for key in KEYS if key not in PASSED_ON and key not in IGNORED]


def _of_type(annotation, low=-1, high=4):
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _of_type(args[0], args[1].low, min(args[1].high, high))
    if origin in (Union, UnionType):
        return [value for option in args for value in _of_type(option)]
    if origin is Literal:
        return list(args)
    if origin is list:
        return [[], *([value] for value in _of_type(args[0]))]
    if origin is dict:
        return [{}]
    numbers = {int: [-1, 0, 1, 2, 4], float: [-1.0, 0.0, 0.1, 1.0, 2.0]}
    if annotation in numbers:
        return [number for number in numbers[annotation] if low <= number <= high]
    return {bool: [False, True], str: ["other"], NoneType: [None]}[annotation]


@functools.cache
def values(key):
    """For a key that is not ours, none is Megatron-Core's default, which would be the same as leaving it out."""
    if key in _BY_HAND:
        return _BY_HAND[key].split()
    found = _of_type(annotation_of(key))
    return [show(value) for value in found if key in OUR_KEYS or value != ConfigContainer().get(key)]
