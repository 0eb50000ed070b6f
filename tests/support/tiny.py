"""The real architectures at sizes that train in milliseconds, in FP32."""

from perf_recipes import tuning
from perf_recipes.deepseek.common import deepseek_v3
from perf_recipes.deepseek.v4 import deepseek_v4_flash
from perf_recipes.gpt_oss.common import gpt_oss_20b
from perf_recipes.kimi.common import kimi_k2
from perf_recipes.llama.common import llama3_8b
from perf_recipes.nemotronh.common import nemotron_3_super
from perf_recipes.qwen.common import qwen3_30b_a3b, qwen3_next_80b_a3b


def _shrink(cfg, **model):
    cfg.model.update(
        num_layers=4,
        hidden_size=32,
        ffn_hidden_size=48,
        num_attention_heads=4,
        num_query_groups=2,
        kv_channels=8,
        seq_length=16,
        vocab_size=256,
        make_vocab_size_divisible_by=32,
        batch_p2p_comm=True,
    )
    cfg.model.update(**model)
    cfg.mixed_precision.bf16 = False
    cfg.target.backend = "portable"
    cfg.train.update(train_iters=3, global_batch_size=8, micro_batch_size=2, manual_gc=False)
    cfg.optimizer.update(lr=3e-3, min_lr=3e-4)
    cfg.scheduler.update(lr_warmup_iters=0, lr_decay_iters=3, lr_decay_style="cosine")
    return cfg


# The router loss weighs far more than in any recipe, so that a mistake in its gradient shows in the norm.
_EXPERTS = {
    "num_moe_experts": 8,
    "moe_ffn_hidden_size": 16,
    "moe_shared_expert_intermediate_size": 16,
    "moe_aux_loss_coeff": 0.1,
}


def llama():
    return _shrink(llama3_8b())


def deepseek():
    return _shrink(
        deepseek_v3(),
        **_EXPERTS,
        num_query_groups=4,
        moe_layer_freq=[0, 1, 1, 1],
        moe_router_topk=2,
        moe_router_num_groups=2,
        moe_router_group_topk=1,
        q_lora_rank=24,
        kv_lora_rank=16,
        qk_head_dim=8,
        qk_pos_emb_head_dim=4,
        v_head_dim=8,
    )


def kimi():
    sizes = {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_head_dim": 8, "qk_pos_emb_head_dim": 4, "v_head_dim": 8}
    cfg = _shrink(kimi_k2(), **_EXPERTS, **sizes, num_query_groups=4, moe_layer_freq=[0, 1, 1, 1], moe_router_topk=2)
    return with_muon(cfg)


def deepseek_v4():
    """Each kind of attention, one hashed router, and one token in nine that sees an H layer's pooled key.

    With few indexer heads, many keys would score exactly zero, and which of those is chosen is arbitrary.
    """
    cfg = _shrink(
        deepseek_v4_flash(),
        **_EXPERTS,
        hybrid_layer_pattern="WECEHE",
        num_layers=6,
        seq_length=144,
        num_query_groups=1,
        q_lora_rank=24,
        v_head_dim=16,
        qk_pos_emb_head_dim=8,
        csa_window_size=8,
        output_projection_groups=2,
        output_projection_lora_rank=8,
        dsa_indexer_n_heads=24,
        dsa_indexer_head_dim=12,
        dsa_indexer_topk=6,
        dsa_indexer_loss_coeff=0.1,
        mhc_sinkhorn_iterations=3,
        moe_router_topk=2,
        moe_router_load_balancing_type="seq_aux_loss",
        moe_num_hash_layers=1,
        hash_moe_vocab_size=256,
    )
    cfg.set("model.dsa_kernel_backend", "none")
    return cfg


def hybrid():
    """Every kind of layer, latent MoE, and two MTP depths that share a layer."""
    return _shrink(
        nemotron_3_super(),
        **_EXPERTS,
        hybrid_layer_pattern="ME*-",
        moe_router_topk=2,
        moe_latent_size=16,
        mamba_num_heads=4,
        mamba_head_dim=16,
        mamba_num_groups=2,
        mamba_state_dim=8,
    )


def qwen():
    return _shrink(qwen3_30b_a3b(), **_EXPERTS | {"moe_shared_expert_intermediate_size": None}, moe_router_topk=2)


def qwen_next():
    sizes = {
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 4,
    }
    # Its own balancing loss counts the microbatches so far, and so depends on the number of data-parallel ranks.
    sizes["moe_router_load_balancing_type"] = "aux_loss"
    # The norm of so narrow a head is steep near zero: at 1e-6, rounding alone moves the second step's gradient by 1e-4.
    sizes["layernorm_epsilon"] = 1e-2
    return _shrink(qwen3_next_80b_a3b(), **_EXPERTS, **sizes, linear_attention_freq=[1, 1, 1, 0], moe_router_topk=2)


def gpt_oss():
    return _shrink(gpt_oss_20b(), num_moe_experts=4, moe_ffn_hidden_size=48, moe_router_topk=2, window_size=[6, 0])


FAMILIES = {
    "llama": llama,
    "deepseek": deepseek,
    "kimi": kimi,
    "hybrid": hybrid,
    "qwen": qwen,
    "gpt-oss": gpt_oss,
    "qwen-next": qwen_next,
    "deepseek-v4": deepseek_v4,
}


def with_muon(cfg):
    """In FP32 and on whole matrices, so that the update is the same in every layout."""
    cfg.optimizer.update(optimizer="muon", muon_nesterov=True, muon_fp32_matmul_prec="highest")
    cfg.model.moe_grouped_gemm = False
    return cfg


def with_fsdp(cfg, strategy="optim_grads_params"):
    """Under Megatron-FSDP, as far as a CPU can run it."""
    tuning.fsdp(cfg)
    cfg.ddp.data_parallel_sharding_strategy = strategy
    cfg.model.update(init_model_with_meta_device=False, gradient_accumulation_fusion=False)
    cfg.set("ddp.gradient_reduce_div_fusion", False)
    return cfg
