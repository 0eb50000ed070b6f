"""On NeMo 26.06's Transformer Engine, a recipe is refused only for what that release lacks."""

import pytest
from comparison.sets import DOCUMENTED
from support.command_lines import resolved
from support.rehearsals import rehearsed, shortened

from perf_recipes.rehearsal import rehearse
from perf_recipes.runtime.backends.nvidia.requirements import Software, missing


def refusals(line):
    return missing(resolved(line).config, Software.complete("2.16.0", (10, 0)))


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_refusal_has_a_cause_and_a_way_round(name):
    cfg, problems = resolved(name).config, refusals(name)
    lacks_nccl_ep = cfg.model.moe_flex_dispatcher_backend == "ncclep"
    is_newer_kind = bool(cfg.mixed_precision.fp4) or cfg.model.activation_func == "squared_relu"
    lacks_fused_mlp = cfg.model.use_transformer_engine_op_fuser and is_newer_kind
    assert len(problems) == lacks_nccl_ep + lacks_fused_mlp
    assert not refusals(" ".join([name, *(problem.message.partition("add: ")[2] for problem in problems)]))


def test_the_suggested_overrides_rehearse_there():
    line = "deepseek_v3_pretrain_64gpu_vrnvl72_nvfp4_proxy model.num_layers=1 model.moe_layer_freq=[1]"
    refused = rehearse(shortened(line), te="2.16")
    assert not refused.ranks and "2.18 or newer (found 2.16.0)" in " ".join(error.message for error in refused.errors)
    overrides = " ".join(error.message.partition("add: ")[2] for error in refused.errors)
    result = rehearsed(shortened(f"{line} {overrides}"), te="2.16")
    assert "deep_ep.hybridep_dispatch" in result.stand_ins
    assert {"nvfp4"} == {matmul["precision"] for matmul in result.ranks[0].matmuls if matmul["kind"] == "experts"}
