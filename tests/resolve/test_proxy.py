import math
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import proxies
from support.runs import on_ranks

from perf_recipes.catalog import list_recipes
from perf_recipes.checks import check
from perf_recipes.config import parameter_count
from perf_recipes.config.arithmetic import TP
from perf_recipes.config.layers import decoder_symbols, mtp_symbols

NAMES = [recipe.name for recipe in list_recipes()]
DEEPSEEK = "deepseek_v3_pretrain_256gpu_gb300_bf16"
SHORT = ("-ms", "2", "-mb", "1", "-gb", "4")
# `make test-proxies` trains every different proxy. This is one for each model.
SAMPLE = NAMES if os.environ.get("ALL_PROXIES") else {one.model: one.name for one in list_recipes(gpu="gb300")}.values()
ON_TWO_RANKS = proxies.distinct(SAMPLE, 2, *SHORT)


def structure(cfg):
    model = cfg.model
    return {
        "layers": set(decoder_symbols(cfg)),
        "first and last kind": model.hybrid_layer_pattern or (decoder_symbols(cfg)[:2], decoder_symbols(cfg)[-2:]),
        "mtp": (model.mtp_num_layers, mtp_symbols(cfg)),
        "latent attention": model.multi_latent_attention,
        "grouped queries": model.num_query_groups < model.num_attention_heads,
        "shared experts": bool(model.moe_shared_expert_intermediate_size),
        "grouped routing": (model.moe_router_group_topk or 0) < (model.moe_router_num_groups or 0),
        "windows": bool(model.window_size and model.window_size[0] + 1 < model.seq_length),
        "latent experts": bool(model.moe_latent_size),
    } | ({"first and last kind": None} if model.hybrid_layer_pattern else {})


@pytest.mark.parametrize("nproc", [1, 2, 3, 8])
def test_every_proxy_keeps_the_structure_and_passes_the_checks(nproc):
    for name in NAMES[nproc % 2 :: 2]:
        resolution = proxies.local(name, nproc)
        assert check(resolution).errors == [], name
        assert structure(resolution.config) == structure(resolution.original), name
        assert parameter_count(resolution.config) < 10_000_000, name


@pytest.mark.parametrize("name", ON_TWO_RANKS)
def test_each_different_proxy_trains(name):
    first, second = on_ranks(2, proxies.train, ON_TWO_RANKS[name])[0]
    assert first.loss == pytest.approx(math.log(256), abs=0.25)
    assert second.finite and second.grad_norm > 0


@pytest.mark.parametrize(("nproc", "sizes"), [(1, (1, 1, None)), (2, (2, 1, None)), (4, (2, 2, 2)), (8, (4, 2, 2))])
def test_parallelism_grows_with_the_ranks(nproc, sizes):
    model = proxies.local(DEEPSEEK, nproc).config.model
    names = "expert_model_parallel_size", "pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"
    assert tuple(getattr(model, name) for name in names) == sizes


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    name=st.sampled_from(NAMES),
    typed=st.fixed_dictionaries(
        {},
        optional={
            "model.tensor_model_parallel_size": st.sampled_from([1, 2]),
            "model.pipeline_model_parallel_size": st.sampled_from([1, 2]),
            "model.num_layers": st.sampled_from([4, 5, 9]),
            "model.hidden_size": st.sampled_from([64, 192]),
            "model.num_attention_heads": st.sampled_from([2, 6, 16]),
            "model.seq_length": st.sampled_from([32, 100]),
            "train.global_batch_size": st.sampled_from([8, 24, 64]),
            "optimizer.lr": st.sampled_from([1e-5, 0.1]),
        },
    ),
)
def test_typed_values_win_and_the_rest_fits_them(name, typed):
    resolution = proxies.local(name, 4, *(f"{key}={value}" for key, value in typed.items()))
    assert {key: resolution.config.get(key) for key in typed} == typed
    errors = check(resolution).errors
    if name.startswith("deepseek_v4"):  # It has no tensor parallelism, and pools 128 tokens at a time.
        errors = [one for one in errors if one.keys[0] not in typed.keys() & {"model.seq_length", TP}]
    assert errors == []


def test_the_note_names_what_is_not_represented():
    (note,) = proxies.local("deepseek_v3_pretrain_256gpu_vrnvl72_nvfp4", 2).notes
    assert all(word in note for word in ("speed", "NVFP4", "CUDA graphs", "dispatcher", "pipeline parallelism"))
    assert "expert parallelism" not in note
