"""Every feature of the NVIDIA backend rehearses at its real width, leaves its trace, and keeps the analytic counts.

Cases that share a warm process stand together.
"""

import pytest
from support.rehearsals import flops_ratio, parameters_missing, rehearsed, shortened

LLAMA = "llama3_8b_pretrain_8gpu_gb300_{} model.num_layers=1"
EAGER = f"{LLAMA} model.cuda_graph_impl=none"
DEEPSEEK = "deepseek_v3_pretrain_{} model.num_layers=1 model.moe_layer_freq=[1] -pp 1"
EAGER_MOE = DEEPSEEK.format("256gpu_gb300_fp8cs")
HYBRID = "{} model.hybrid_layer_pattern='\"{}\"'"
TP_OVERLAP = "-tp 2 comm_overlap.tp_comm_overlap=true"
FP8_ATTENTION = "mixed_precision.fp8_dot_product_attention=true"
DOCUMENT_MASKS = "dataset.reset_attention_mask=true dataset.eod_mask_loss=true"

# A command line, and what must show: a stand-in, a collective as "group:op", or a matmul as "name=precision".
CASES = {
    "bf16, full-iteration graph, gradient and parameter overlap": (
        LLAMA.format("bf16"),
        "mlp.linear_fc1=bf16 data_parallel_with_cp:reduce_scatter data_parallel_with_cp:all_gather",
    ),
    "current scaling, bf16 edge layers, FP8 attention, userbuffers": (
        f"{EAGER.format('fp8cs')} model.num_layers=3 model.first_last_layers_bf16=true {FP8_ATTENTION} {TP_OVERLAP}",
        "mlp.linear_fc1=fp8 mlp.linear_fc1=bf16 attention=fp8 tensor_model_parallel:userbuffers_reduce_scatter",
    ),
    "mxfp8, context parallelism": (f"{EAGER.format('fp8mx')} -cp 2", "mlp.linear_fc2=mxfp8 context_parallel:send"),
    "nvfp4 with parameter gather": (LLAMA.format("nvfp4"), "mlp.linear_fc2=nvfp4 nvfp4_multi_tensor_2d_partial_cast"),
    "document masks": (f"{EAGER.format('bf16')} {DOCUMENT_MASKS}", "attention=bf16 fused_rope_forward"),
    "local graphs, NCCL user buffers": (
        f"{LLAMA.format('bf16')} model.cuda_graph_impl=local ddp.nccl_ub=true",
        "register_mem_pool",
    ),
    "FSDP, layer offload": (
        "llama3_70b_pretrain_64gpu_gb300_bf16 model.num_layers=3 model.cpu_offloading_num_layers=1",
        "register_mem_pool data_parallel_with_cp:all_gather",
    ),
    "interleaved pipeline": (
        "llama3_70b_pretrain_64gpu_gb300_fp8mx model.num_layers=4 -pp 2 -vp 2",
        "pipeline_model_parallel:send pipeline_model_parallel:recv",
    ),
    "HybridEP, layer graphs, recompute, MTP": (
        DEEPSEEK.format("256gpu_gb300_bf16"),
        "hybridep_dispatch share_storage layers.eh_proj=bf16",
    ),
    "NCCL EP without a capacity": (DEEPSEEK.format("128gpu_vrnvl72_nvfp4"), "ep_combine experts.linear_fc1=nvfp4"),
    "latent attention, context parallelism": (f"{EAGER_MOE} -cp 2", "context_parallel:send"),
    "all-to-all": (f"{EAGER_MOE} model.moe_token_dispatcher_type=alltoall", "expert_model_parallel:all_to_all"),
    "mamba_ssm scan": (
        HYBRID.format("nemotronh_56b_pretrain_64gpu_b200_fp8cs", "M-*"),
        "mamba_split_conv1d_scan_combined mixer.in_proj=fp8",
    ),
    "cuDNN scan": (
        HYBRID.format("nemotron_3_nano_pretrain_8gpu_b200_bf16", "ME") + " model.mamba_kernel_backend=cudnn",
        "mamba2_fwd mamba2_bwd",
    ),
    "op fuser, paged stash, combined 1F1B, NCCL EP": (
        DEEPSEEK.format("256gpu_gb300_fp8mx"),
        "grouped_gemm_glu_wrapper_sm100 paged_stash_copy_kernel ep_combine attention=mxfp8 output_layer=mxfp8",
    ),
    "hybrid sharding and combined 1F1B, with an embedding under the recipe's bucket size": (
        DEEPSEEK.format("256gpu_gb300_fp8mx_hsdp") + " model.vocab_size=16384",
        "layers.eh_proj=mxfp8",
    ),
    "document masks under NCCL EP": (
        HYBRID.format("nemotron_3_super_pretrain_64gpu_b200_nvfp4", "ME*M")
        + f" model.num_layers_at_end_in_bf16=1 model.mtp_num_layers=0 {DOCUMENT_MASKS} model.cuda_graph_impl=none",
        "ep_combine mamba_split_conv1d_scan_combined attention=bf16",
    ),
    "per-module precision": (
        HYBRID.format("nemotron_3_super_pretrain_64gpu_b200_nvfp4", "ME*M")
        + " model.num_layers_at_end_in_bf16=1 model.mtp_num_layers=0",
        "experts.linear_fc1=nvfp4 self_attention.linear_qkv=bf16 mixer.out_proj=mxfp8",
    ),
    "the nvfp4 proxy's attention and head": (
        DEEPSEEK.format("4gpu_vrnvl72_nvfp4_proxy"),
        "experts.linear_fc1=nvfp4 attention=mxfp8 output_layer=bf16 hybridep_dispatch",
    ),
    "fine-grained offload": (
        f"{EAGER_MOE} model.fine_grained_activation_offloading=true model.offload_modules=[core_attn,expert_fc1]",
        "experts.linear_fc1=fp8",
    ),
    "block scaling and DeepEP on Hopper": (
        DEEPSEEK.format("1024gpu_h100_bf16")
        + " model.moe_flex_dispatcher_backend=deepep"
        + " mixed_precision.fp8=hybrid mixed_precision.fp8_recipe=blockwise mixed_precision.fp8_param_gather=true",
        "experts.linear_fc1=fp8_blocks fp8_block_scaling_partial_cast deepep_dispatch deepep_combine",
    ),
}


def traces(result):
    found = {name.partition(".")[2] for name in result.stand_ins}
    for rank in result.ranks:
        found |= {f"{item['group']}:{item['op']}" for item in rank.collectives}
        for matmul in rank.matmuls:
            found |= {f"{name}={matmul['precision'].replace(' ', '_')}" for name in matmul["name"].split(", ")}
    return found


@pytest.mark.parametrize(("line", "expected"), CASES.values(), ids=CASES)
def test_it_rehearses(line, expected):
    resolution = shortened(line)
    model, result = resolution.config.model, rehearsed(resolution)
    assert set(expected.split()) <= traces(result)
    assert parameters_missing(resolution.config, result) == 0
    assert flops_ratio(resolution.config, result) == pytest.approx(1, abs=0.01)
    for rank in result.ranks:
        assert (rank.graph_replays > 0) >= (model.cuda_graph_impl != "none")
        assert (rank.offloaded_gib > 0) == (model.cpu_offloading or model.fine_grained_activation_offloading)
        if model.cuda_graph_impl == "full_iteration" or model.moe_paged_stash or not model.num_moe_experts:
            assert rank.host_reads == 0
        else:  # a dispatcher without a fixed capacity waits for its token counts
            assert rank.host_reads > 0
