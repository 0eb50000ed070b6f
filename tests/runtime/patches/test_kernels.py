"""Each patch is still needed: with that one undone, Megatron-Core fails or passes our kernel by."""

import inspect

import pytest
import torch
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer import hyper_connection
from megatron.core.transformer.moe import router
from support import tiny
from support.runs import trainer

from perf_recipes.runtime.backends.portable.cross_entropy import cross_entropy
from perf_recipes.runtime.megatron_config import transformer_config
from perf_recipes.runtime.patches import kernels
from perf_recipes.runtime.patches.patch import Patch, applied
from perf_recipes.runtime.trainer import Trainer


def packed_hybrid():
    cfg = tiny.hybrid()
    cfg.dataset.reset_attention_mask = True
    return cfg


# The end of a patch's target, and a model and the error that show the need for it.
FAILURES = {
    "multi_latent_attention:TELinear": (tiny.deepseek, "Unsupported linear_q_down_proj"),
    "hybrid_attention:TELinear": (tiny.deepseek_v4, "Unsupported linear_q_down_proj"),
    "rotate_activation": (tiny.deepseek_v4, "only support bf16"),
    "moe_layer:HAVE_TE": (tiny.hybrid, "TransformerEngine is required"),
    "moe_layer:TELinear": (tiny.hybrid, "not callable"),
    "moe_layer:TENorm": (tiny.hybrid, "not callable"),
    "HAVE_MAMBA_SSM": (tiny.hybrid, "MambaSSM is not installed"),
    "sequence_packing_support": (packed_hybrid, "causal_conv1d"),
    "HAVE_FLA": (tiny.qwen_next, "FLA"),
    "ExtendedRMSNorm": (tiny.hybrid, None),  # a mock, whose errors say nothing
}

# The end of a patch's target, and an operation that a step runs more often without it.
WASTE = {
    "ColumnParallelLinear._forward_impl": "aten::add_",  # of each weight's gradient to its main gradient
    "RowParallelLinear._forward_impl": "aten::add_",
    "dist_reduce_scatter_func": "reduce_scatter",
    "dist_all_gather_func": "allgather",
    ":permute": "index_add",
    ":unpermute": "scatter_add",
    "sort_chunks_by_idxs": "aten::cat",
}


def undoing(ending):
    (patch,) = [patch for patch in kernels.PATCHES if patch.target.endswith(ending)]
    original = getattr(*patch.locate())
    return [Patch(patch.target, lambda _: original, "undone")]


def test_every_patch_is_tested():
    assert len(kernels.PATCHES) == len(
        [
            *FAILURES,
            *WASTE,
            "get_backend_from_config",
            "_apply_rotary_pos_emb_bshd",
            "router_gating_linear",
            "native_h_post_bda",
        ]
    )


@pytest.mark.parametrize("ending", FAILURES)
def test_training_fails_without(ending):
    family, message = FAILURES[ending]
    cfg, undo = family(), undoing(ending)
    if cfg.model.moe_latent_size:
        cfg.model.moe_use_norm_before_up_proj = True
    with trainer(cfg) as started:
        started.step()
        with applied(undo), pytest.raises(Exception, match=message):
            Trainer(cfg, transformer_config(cfg, transformer_impl="local"), started.backend, started.groups).step()


def test_models_pass_our_cross_entropy_by_without_the_patch():
    cfg, undo = tiny.llama(), undoing("get_backend_from_config")
    with trainer(cfg) as started, applied(undo):
        unpatched = Trainer(cfg, transformer_config(cfg, transformer_impl="local"), started.backend, started.groups)
    assert started.model[0].module.vocab_parallel_cross_entropy is cross_entropy
    assert unpatched.model[0].module.vocab_parallel_cross_entropy is not cross_entropy


def count_in_a_step(started, operation):
    with torch.autograd.profiler.profile() as profile:
        started.step()
    return sum(operation in event.name() for event in profile.kineto_results.events())


@pytest.mark.parametrize("ending", WASTE)
def test_a_step_does_needless_work_without(ending):
    cfg, undo = tiny.deepseek(), undoing(ending)
    cfg.train.global_batch_size = cfg.train.micro_batch_size
    with trainer(cfg) as started:
        started.step()
        patched = count_in_a_step(started, WASTE[ending])
        with applied(undo):
            assert count_in_a_step(started, WASTE[ending]) > patched


def test_megatron_does_not_compile_its_rotation():
    assert inspect.unwrap(rope_utils._apply_rotary_pos_emb_bshd) is rope_utils._apply_rotary_pos_emb_bshd


def test_the_stock_router_multiplies_in_bf16_on_any_cpu():
    tokens, weight = torch.ones(4, 1, 8, dtype=torch.bfloat16), torch.ones(2, 8, dtype=torch.bfloat16)
    with torch.profiler.profile(record_shapes=True) as profile:
        router.router_gating_linear(tokens, weight, None, torch.bfloat16)
    (product,) = [event for event in profile.profiler.kineto_results.events() if event.name() == "aten::mm"]
    assert product.dtypes()[:2] == ["c10::BFloat16"] * 2


def test_the_stock_hyper_connection_multiplies_in_bf16_on_any_cpu():
    mixing, streams = torch.ones(2, 3, 1, 4, 4, dtype=torch.bfloat16)
    with torch.compiler.set_stance("force_eager"), torch.profiler.profile(record_shapes=True) as profile:
        hyper_connection.native_h_post_bda(mixing, streams, streams[..., 0], streams[:, :, 0], None)
    (product,) = [event for event in profile.profiler.kineto_results.events() if event.name() == "aten::bmm"]
    assert product.dtypes()[:2] == ["c10::BFloat16"] * 2
