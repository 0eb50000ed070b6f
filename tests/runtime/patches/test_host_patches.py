"""Each patch has a test that fails once Megatron-Core no longer needs it."""

import inspect

import megatron.core.optimizer
import pytest
import torch
from megatron.core import utils
from megatron.core.activation_policy.recompute import checkpointing
from megatron.core.optimizer import clip_grads
from support import tiny, without_patch
from support.runs import on_ranks, trainer

from perf_recipes.runtime.machine import installed, visible_gpus
from perf_recipes.runtime.patches import no_cuda, no_engine

_EP = {"expert_model_parallel_size": 2}
_CORE = "megatron.core."
_NO_CUDA = "NVIDIA driver|not compiled with CUDA|re-initialize CUDA"

# For each patch: ranks, changes to the DeepSeek model, and the error that comes without it.
BREAKS = {
    "views": (1, {}, _NO_CUDA),
    f"{_CORE}tensor_parallel.random:_set_cuda_rng_state": (1, {}, None),
    f"{_CORE}transformer.moe.token_dispatcher:maybe_move_tensor_to_cpu": (2, _EP, "Tensor|split"),
    f"{_CORE}tensor_parallel.mappings:_gather_along_first_dim": (
        4,
        {**_EP, "expert_tensor_parallel_size": 2},
        "invalid tensor size|Connection",
    ),
    f"{_CORE}distributed.fsdp.mcore_adapter_v1:DeviceMesh": (1, {"use_megatron_fsdp": True}, _NO_CUDA),
    "torch:Tensor.cuda": (
        2,
        {"pipeline_model_parallel_size": 2, "pipeline_model_parallel_layout": "Ettt|tmL"},
        _NO_CUDA,
    ),
    "torch:Tensor.record_stream": (2, {**_EP, "bf16": True, "overlap_moe_expert_parallel_comm": True}, "record_stream"),
    f"{_CORE}distributed.param_gather:all_gather_v": (2, {"muon": True}, "invalid tensor size|Connection"),
    f"{_CORE}optimizer:LayerWiseDistributedOptimizer": (1, {"muon": True}, "TensorParallelMuon|config"),
    "torch:Tensor.type": (1, {}, "torch.cuda.FloatTensor"),
    f"{_CORE}transformer.multi_token_prediction:is_inference_column_parallel_linear": (1, {}, "isinstance"),
    f"{_CORE}transformer.multi_latent_attention:QuantizedTensor": (1, {}, "isinstance"),
}
TESTED_BELOW = {
    f"{_CORE}activation_policy.recompute.checkpointing:_get_share_storage",
    f"{_CORE}optimizer:USING_PYTORCH_OPTIMIZER",
    *(f"{_CORE}optimizer.clip_grads:{name}" for name in ("multi_tensor_applier", "l2_norm_impl")),
    f"{_CORE}optimizer.clip_grads:multi_tensor_scale_tensor_impl",
}
bare_machine = pytest.mark.skipif(
    visible_gpus() > 0 or installed("transformer_engine"), reason="needs a machine without CUDA or Transformer Engine"
)


def test_every_patch_is_tested():
    modules = (no_cuda, no_engine)
    targets = {patch.target for module in modules for patch in (*module.PATCHES, *module.WHILE_BUILDING_OPTIMIZER)}
    assert targets | {"views"} == BREAKS.keys() | TESTED_BELOW


@bare_machine
@pytest.mark.parametrize("target", BREAKS)
def test_training_goes_wrong_without(target):
    world_size, settings, error = BREAKS[target]
    cfg = tiny.kimi() if "muon" in settings else tiny.deepseek()
    cfg.model.update(**{key: value for key, value in settings.items() if key not in ("use_megatron_fsdp", "muon")})
    cfg.ddp.use_megatron_fsdp = "use_megatron_fsdp" in settings
    cfg.target.num_gpus = world_size
    if error:
        with pytest.raises(AssertionError, match=error):
            on_ranks(world_size, without_patch.train, cfg, target)
    else:  # silently: the tracker never restores a state, so dropout draws other numbers
        cfg.model.attention_dropout = cfg.model.hidden_dropout = 0.5
        patched, unpatched = (on_ranks(1, without_patch.train, cfg, left_out)[0] for left_out in (None, target))
        assert patched[0].loss != unpatched[0].loss


@bare_machine
def test_stock_clipping_still_reads_each_norm_on_the_host():
    assert clip_grads.l2_norm_impl is utils.local_multi_tensor_l2_norm
    assert "float(" in inspect.getsource(utils.local_multi_tensor_l2_norm)
    assert clip_grads.multi_tensor_scale_tensor_impl is None


@pytest.mark.parametrize("module", [megatron.core.optimizer, clip_grads])
def test_the_optimizer_still_takes_transformer_engine_wherever_it_is_installed(module):
    assert "try:\n    from transformer_engine.pytorch.optimizers import" in inspect.getsource(module)


def test_stock_recompute_still_needs_a_compiler():
    assert "load_inline(" in inspect.getsource(checkpointing._get_share_storage)


def test_torch_and_megatron_are_left_as_they_were():
    def state():
        return (
            torch.Tensor.cuda,
            torch.Tensor.type,
            torch.Tensor.record_stream,
            clip_grads.torch,
            clip_grads.l2_norm_impl,
        )

    before, functions = state(), (torch.zeros, torch.cuda.current_device)
    with trainer(tiny.llama()):
        assert state() != before
        assert (torch.zeros, torch.cuda.current_device) == functions
    assert state() == before
