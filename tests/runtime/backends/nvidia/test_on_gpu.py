"""The NVIDIA backend on one real GPU. A case that this GPU or its libraries cannot run is skipped, with the reason."""

import functools
import os
import statistics
from pathlib import Path
from pydoc_data import topics
from unittest import mock

import pytest
import torch
from support import same_weights
from support.commands import metrics, perf_recipes
from support.runs import trainer

from perf_recipes.checks import check
from perf_recipes.resolve import needs, resolve
from perf_recipes.runtime.backends.nvidia.requirements import Software, missing
from perf_recipes.runtime.ranks import Ranks

pytestmark = pytest.mark.device

# Wide enough for every quantized kernel, and with heads that the fused attention kernels take.
SIZES = "--proxy local --backend nvidia -sl 256 -ms 30 --lr 1e-3 model.hidden_size=256 model.ffn_hidden_size=512"
EXPERTS = (
    "model.moe_flex_dispatcher_backend=null model.moe_ffn_hidden_size=128 model.moe_shared_expert_intermediate_size=128"
)
MODELS = {
    "llama": "llama3_8b_pretrain_8gpu_gb300_bf16 model.kv_channels=128",
    "deepseek": f"""deepseek_v3_pretrain_256gpu_gb300_bf16 {EXPERTS} model.q_lora_rank=128 model.kv_lora_rank=128
        model.qk_head_dim=128 model.qk_pos_emb_head_dim=64 model.v_head_dim=128""",
    "hybrid": f"""nemotron_3_5_lightning_pretrain_8gpu_b200_bf16 {EXPERTS} model.kv_channels=128
        model.mamba_num_heads=32""",
}
for _name, _recipe in {
    "qwen": "qwen3_30b_a3b_pretrain_8gpu_gb300_bf16",
    "gpt-oss": "gpt_oss_120b_pretrain_64gpu_gb300_bf16",
}.items():
    MODELS[_name] = (
        f"{_recipe} model.moe_flex_dispatcher_backend=null model.moe_ffn_hidden_size=128 model.kv_channels=64"
    )
MODELS["hybrid without mamba"] = MODELS["hybrid"] + " model.hybrid_layer_pattern=*E*-"
EAGER = "model.cuda_graph_impl=none"
FP8 = "mixed_precision.fp8=hybrid optimizer.use_precision_aware_optimizer=false"
GATHERED = f"{FP8} mixed_precision.fp8_param_gather=true"


def words(model, overrides=""):
    unfused = "" if needs.APEX in Software.here().versions else "model.gradient_accumulation_fusion=false"
    return (
        f"{MODELS[model]} {SIZES} {unfused} {EAGER} {overrides} --data text --dataset_paths {topics.__file__}".split()
    )


def config(model, overrides=""):
    resolution = resolve(words(model, overrides))
    if lacking := missing(resolution.config, Software.here()):
        pytest.skip(lacking[0].message)
    assert check(resolution).errors == []
    return resolution.config


def environment(cfg):
    return mock.patch.dict(os.environ, {name: str(value) for name, value in cfg.env_vars.items()})


@functools.cache
def losses(model, overrides=""):
    cfg = config(model, overrides)
    with environment(cfg), trainer(cfg, "cuda") as started:
        found = [record.loss for record in started.steps()]
    assert found[0] > 5 and found[-1] < 3.2, f"it did not learn: {found}"
    return found


def assert_follows(model, overrides, baseline, tolerance):
    """Step by step while the runs still have nearly equal weights, and on average at the end."""
    got, wanted = losses(model, overrides), losses(model, baseline)
    print(f"{model} {overrides}: largest gap {max(abs(a / b - 1) for a, b in zip(got, wanted, strict=True)):.2e}")
    assert got[:8] == pytest.approx(wanted[:8], rel=tolerance)
    assert statistics.fmean(got[-8:]) == pytest.approx(statistics.fmean(wanted[-8:]), rel=tolerance)


def case(*values, unconfirmed):
    return pytest.param(*values, marks=[pytest.mark.unconfirmed] * unconfirmed)


@pytest.mark.parametrize("model", [case(model, unconfirmed=model == "hybrid") for model in MODELS])
def test_nvidia_gives_the_portable_backends_losses(model):
    nvidia = config(model, "optimizer.use_precision_aware_optimizer=false")
    portable = resolve([word.replace("nvidia", "portable") for word in words(model)]).config
    nvidia.train.train_iters = portable.train.train_iters = 4
    with environment(nvidia):
        records = same_weights.train(Ranks(), nvidia, "cuda")
    for got, wanted in zip(records, same_weights.train(Ranks(), portable, "cuda"), strict=True):
        assert (got.loss, got.other_losses) == (
            pytest.approx(wanted.loss, rel=5e-3),
            pytest.approx(wanted.other_losses, rel=2e-2),
        )
        assert got.grad_norm == pytest.approx(wanted.grad_norm, rel=5e-2)


PRECISIONS = {
    "fp8 current scaling": FP8,
    "fp8 gathered": GATHERED,
    "fp8 block scaling": f"{GATHERED} mixed_precision.fp8_recipe=blockwise",
    "fp8 with bf16 edges": f"""{GATHERED} mixed_precision.first_last_layers_bf16=true
        mixed_precision.num_layers_at_start_in_bf16=1 mixed_precision.num_layers_at_end_in_bf16=1""",
    "mxfp8": f"{GATHERED} mixed_precision.fp8_recipe=mxfp8 mixed_precision.reuse_grad_buf_for_mxfp8_param_ag=true",
    "nvfp4": "mixed_precision.fp4=e2m1 mixed_precision.fp4_param_gather=true",
}


@pytest.mark.parametrize("precision", [case(name, unconfirmed=name in ("mxfp8", "nvfp4")) for name in PRECISIONS])
@pytest.mark.parametrize("model", [case(model, unconfirmed=model in ("deepseek", "hybrid")) for model in MODELS])
def test_each_precision_follows_bf16(model, precision):
    assert_follows(model, PRECISIONS[precision], "", 5e-2 if precision == "nvfp4" else 2e-2)
    assert losses(model, PRECISIONS[precision])[0] != losses(model)[0], "nothing was quantized"


@pytest.mark.parametrize("scaling", ["delayed", *(case(name, unconfirmed=True) for name in ("tensorwise", "mxfp8"))])
def test_fp8_attention_follows_bf16(scaling):
    linears = f"{FP8} mixed_precision.fp8_recipe={scaling}"
    overrides = f"{linears} mixed_precision.fp8_dot_product_attention=true"
    assert_follows("llama", overrides, "", 2e-2)
    assert losses("llama", overrides)[0] != losses("llama", linears)[0], "attention was not quantized"


def test_modules_named_in_the_quant_recipe_stay_in_bf16():
    assert losses("llama", f"{FP8} model.quant_recipe={{*:bf16}}")[0] == pytest.approx(losses("llama")[0], rel=1e-6)
    assert losses("llama", FP8)[0] != pytest.approx(losses("llama")[0], rel=1e-6)


ROUTER = "model.cuda_graph_modules=[attn,moe_router,moe_preprocess]"


@pytest.mark.parametrize(
    ("model", "graphs", "precision"),
    [
        ("llama", "full_iteration", ""),
        ("llama", "full_iteration", GATHERED),
        ("llama", "transformer_engine", ""),
        ("llama", "transformer_engine", GATHERED),
        ("llama", "local", ""),
        ("deepseek", f"transformer_engine {ROUTER}", ""),
        ("hybrid", "transformer_engine model.cuda_graph_modules=[attn,mamba,moe_router,moe_preprocess]", ""),
        ("hybrid without mamba", f"transformer_engine {ROUTER}", ""),
    ],
)
def test_graphs_follow_eager(model, graphs, precision):
    losses(model, precision)
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
    ) as replay:
        assert_follows(model, f"{precision} model.cuda_graph_impl={graphs}", precision, 5e-3)
    assert replay.call_count >= 20


@pytest.mark.parametrize(
    ("model", "feature"),
    [
        ("llama", "optimizer.use_precision_aware_optimizer=false"),
        ("llama", "comm_overlap.overlap_param_gather=false comm_overlap.overlap_grad_reduce=false"),
        ("llama", "model.cpu_offloading_num_layers=2"),
        ("llama", "model.fine_grained_activation_offloading=true model.offload_modules=[core_attn,attn_proj]"),
        ("llama", "model.use_transformer_engine_op_fuser=true"),
        ("llama", "ddp.use_megatron_fsdp=true model.init_model_with_meta_device=false"),
        ("llama", "model.recompute_num_layers=2"),
        ("deepseek", "model.recompute_modules=[mla_up_proj,mlp]"),
        ("deepseek", "model.use_transformer_engine_op_fuser=true model.recompute_modules=[mla_up_proj]"),
    ],
)
def test_features_that_should_not_change_the_loss(model, feature):
    assert_follows(model, feature, "", 1e-2)


def test_a_step_reads_the_device_once():
    cfg = config("llama")
    with environment(cfg), trainer(cfg, "cuda") as started:
        started.step()
        started.step()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as reads:
                started.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert [Path(read.filename).name for read in reads if "synchronizing" in str(read.message)] == ["trainer.py"]


def test_the_command_trains_and_records_the_gpu(tmp_path):
    config("llama")
    visible = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
    done = perf_recipes("run", *words("llama", "logger.timing_log_level=2"), "--out", tmp_path, env=visible)
    assert done.returncode == 0, done.stderr
    assert "nvidia backend on" in done.stdout
    last = metrics(tmp_path)[-1]
    assert last["loss"] < 3.2
    assert 0 < last["peak_memory_gib"] <= last["peak_memory_reserved_gib"]
    assert 0 < last["timers_s"]["backward-compute"] < last["timers_s"]["forward-backward"] < last["step_s"]
    assert torch.cuda.get_device_name() in (tmp_path / "environment.json").read_text()


@pytest.mark.parametrize("model", ["llama", case("deepseek", unconfirmed=True)])
def test_qk_clipping_holds_the_logits_down(model):
    def largest(overrides):
        cfg = config(model, f"model.log_max_attention_logit=true {overrides}")
        with environment(cfg), trainer(cfg, "cuda") as started:
            return [record.statistics["max attention logit"] for record in started.steps()]

    free = largest("")
    clipped = largest(f"model.qk_clip=true model.qk_clip_threshold={free[0] / 2}")
    print(f"{model}: {free[0]:.3f} to {free[-1]:.3f} unclipped, and to {clipped[-1]:.3f} clipped")
    assert clipped[0] == pytest.approx(free[0], rel=1e-2)
    assert clipped[1] < 0.75 * free[1] and clipped[-1] < free[-1]
