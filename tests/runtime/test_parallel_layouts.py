"""Every parallel layout must give one process's losses and gradient norms, from the same weights and microbatches."""

import functools

import pytest
from support import random_layouts, same_weights, tiny
from support.initial_weights import initial_weights
from support.runs import on_ranks
from support.same_weights import figures

from perf_recipes import tuning

TP = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
PP = {"pipeline_model_parallel_size": 2}
VP = {**PP, "virtual_pipeline_model_parallel_size": 2, "overlap_p2p_comm": True, "batch_p2p_comm": False}
EP = {"expert_model_parallel_size": 2}
CP = {"context_parallel_size": 2}
SELECTIVE = {"recompute_granularity": "selective"}

CASES = {
    "llama": {
        "dp": (2, {}),
        "tp+sp": (2, TP),
        "tp": (2, {**TP, "sequence_parallel": False}),
        "pp": (2, PP),
        "pp+vp": (2, VP),
        "cp": (2, CP),
        "tp+sp+cp": (4, TP | CP),  # one key head on each rank, which cannot be shared out
        "tp+sp+pp+vp": (4, TP | VP),
        "dp+pp+vp": (4, {**VP, "pipeline_model_parallel_layout": "E|tt|t|tL"}),
        "full recompute": (
            1,
            {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 3},
        ),
    },
    "deepseek": {
        "dp": (2, {}),
        "tp+sp": (2, TP),
        "tp+sp+etp": (2, {**TP, "expert_tensor_parallel_size": 2}),
        "pp": (2, {**PP, "pipeline_model_parallel_layout": "Ettt|tmL"}),
        "pp+vp": (2, {**VP, "pipeline_model_parallel_layout": "Et|t|tt|mL"}),
        "ep": (2, EP),
        "cp+ep": (2, CP | EP),
        "ep+recompute": (2, {**EP, **SELECTIVE, "recompute_modules": ["mla_up_proj", "moe_act", "layernorm", "mlp"]}),
        "tp+sp+ep+pp+vp": (4, {**TP, **EP, **VP, "pipeline_model_parallel_layout": "Et|t|t|tmL"}),
    },
    "deepseek-v4": {
        "pp+recompute": (
            2,
            {**PP, **SELECTIVE, "hybrid_layer_pattern": "WEC|EHE", "recompute_modules": ["mhc", "mla_up_proj"]},
        ),
    },
    "qwen": {"tp+sp+ep+pp": (4, TP | EP | PP)},
    "gpt-oss": {"cp": (2, CP), "tp+sp": (2, TP), "ep+pp+vp": (4, EP | VP)},
    "hybrid": {
        "dp": (2, {}),
        "tp+sp": (2, TP),
        "pp": (2, {**PP, "hybrid_layer_pattern": "ME|*-"}),
        "pp+vp": (2, {**VP, "hybrid_layer_pattern": "M|E|*|-"}),
        "ep": (2, EP),
        "cp": (2, CP),
        "tp+sp+ep+pp": (4, {**TP, **EP, **PP, "hybrid_layer_pattern": "ME|*-"}),
    },
}


@functools.cache
def one_process(family):
    return figures(on_ranks(1, same_weights.train, tiny.FAMILIES[family]())[0])


def assert_close(records, expected, tolerance):
    for step, (got, wanted) in enumerate(zip(figures(records), expected, strict=True), 1):
        assert got == pytest.approx(wanted, rel=tolerance, abs=0), f"step {step}"


@pytest.mark.parametrize(("family", "layout"), [(family, layout) for family in CASES for layout in CASES[family]])
def test_layout_matches_one_process(family, layout):
    world_size, settings = CASES[family][layout]
    cfg = tiny.FAMILIES[family]()
    cfg.model.update(**settings)
    cfg.target.num_gpus = world_size
    cfg.ddp.align_param_gather = "virtual_pipeline_model_parallel_size" in settings
    for records in on_ranks(world_size, same_weights.train, cfg):
        assert_close(records, one_process(family), 1e-4)


@pytest.mark.parametrize(("family", "settings"), [("llama", TP), ("deepseek", EP), ("hybrid", {})])
def test_megatron_fsdp_matches_plain_data_parallelism(family, settings):
    cfg = tiny.FAMILIES[family]()
    cfg.model.update(**settings)
    world_size = cfg.target.num_gpus = 4 if settings is TP else 2
    plain = on_ranks(world_size, same_weights.train_from_seed, cfg)[0]
    tuning.fsdp(cfg)
    cfg.model.update(init_model_with_meta_device=False, gradient_accumulation_fusion=False)
    cfg.set("ddp.gradient_reduce_div_fusion", False)
    assert_close(on_ranks(world_size, same_weights.train_from_seed, cfg)[0], figures(plain), 1e-4)


@pytest.mark.parametrize("family", ["deepseek", "hybrid"])
def test_the_oracle_has_mtp_and_router_losses(family):
    first = one_process(family)[0]
    assert first["mtp_1 loss"] == pytest.approx(first["loss"], rel=0.1)
    assert 0.9 < first["seq_load_balancing_loss"] < 1.5  # 1 when tokens are spread evenly


@pytest.mark.parametrize("pipeline", [{}, {**VP, "pipeline_model_parallel_layout": "Et|t|t|tmL"}], ids=["alone", "vp"])
def test_combined_1f1b_matches_the_plain_schedule(pipeline):
    cfg = tiny.deepseek()
    cfg.mixed_precision.bf16 = True  # Megatron-Core offers it in BF16 only, so the two agree to rounding
    cfg.model.update(**EP, **pipeline)
    cfg.train.global_batch_size = 16
    world_size = cfg.target.num_gpus = 4 if pipeline else 2
    plain = on_ranks(world_size, same_weights.train, cfg)[0]
    cfg.comm_overlap.overlap_moe_expert_parallel_comm = True
    assert_close(on_ranks(world_size, same_weights.train, cfg)[0], figures(plain), 5e-3)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_layout_matches_one_process(seed):
    architecture, settings, cfg = random_layouts.draw(seed)
    assert random_layouts.error(architecture, cfg) < random_layouts.TOLERANCE, (architecture, settings)


def mtp_in_the_middle():
    cfg = tiny.deepseek()
    cfg.model.update(pipeline_model_parallel_size=3, pipeline_model_parallel_layout="Et|tttm|L")
    cfg.target.num_gpus = 3
    return cfg


def test_mtp_before_the_last_stage_matches_one_process():
    assert_close(on_ranks(3, same_weights.train, mtp_in_the_middle())[0], one_process("deepseek"), 1e-4)


def test_mtp_starts_from_the_input_embedding_and_an_untied_output_layer_does_not():
    first, middle, last = on_ranks(3, initial_weights, mtp_in_the_middle())
    embedding = first["embedding.word_embeddings.weight"]
    assert (middle["embedding.word_embeddings.weight"] == embedding).all()
    assert (last["output_layer.weight"] != embedding).any()
