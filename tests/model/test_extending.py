"""A GPU and a kind of layer that the source has never heard of, each defined in one place."""

import json

import pytest
from support.command_lines import resolved

from perf_recipes import cli
from perf_recipes.checks import check
from perf_recipes.config import GPUS, Gpu, flops_per_token, parameter_count
from perf_recipes.fabric.traffic import recipe_traffic
from perf_recipes.findings import Rule, must_divide
from perf_recipes.model.context import Width
from perf_recipes.model.kernels import linear, tensor_parallel
from perf_recipes.model.layers import KINDS
from perf_recipes.model.layers.base import DecoderLayer, Operation, Tensor
from perf_recipes.model.spec import ModelSpec
from perf_recipes.model.work import total
from perf_recipes.plan import plan, tune
from perf_recipes.runtime.checkpoints.compatibility import differences

DENSE = "llama3_8b_pretrain_8gpu_h100_bf16"
HYBRID = "nemotronh_56b_pretrain_64gpu_gb300_fp8cs"
TOKENS, HIDDEN, RANK, GIB = 8192, 8192, 2048, 2**30


class Bottleneck(DecoderLayer):
    """Two matmuls through a narrow middle."""

    symbol, title, scope, keys = "B", "bottleneck", "mlp", "kv_lora_rank"

    def matrices(self):
        ctx, middle = self.ctx, Width(self.model.kv_lora_rank, "kv_lora_rank", self.ctx.tp)
        return [ctx.matrix("mixer.down", middle, ctx.hidden), ctx.matrix("mixer.up", ctx.hidden, middle)]

    def tensors(self):
        yield from super().tensors()
        yield Tensor("middle", self.ctx.tokens * self.weights[0].outputs.local, 2, recomputed_by=("mlp",))

    def operations(self):
        yield from super().operations()
        yield Operation(total(linear(self.ctx, one) for one in self.weights).add(tensor_parallel(self.ctx)), ("mlp",))

    def constraints(self):
        return must_divide(
            self.cfg, Rule("bottleneck-width", "impossible"), "model.kv_lora_rank", "model.tensor_model_parallel_size"
        )

    def proxy_sizes(self, is_typed):
        yield {"kv_lora_rank": 16}


@pytest.fixture
def bottleneck():
    KINDS.append(Bottleneck)
    yield
    KINDS.remove(Bottleneck)


@pytest.fixture
def x900(monkeypatch):
    rates = {"fp8_tflops": 4000, "hbm_gbps": 6700, "nvlink_gbps": 900, "network_gbps": 100, "host_gbps": 128}
    monkeypatch.setitem(GPUS, "x900", Gpu("Hopper", (9, 0), 160.0, 2000, gpus_per_node=8, nvlink_domain=8, **rates))


def layers(count, more=""):
    return resolved(f"{HYBRID} model.hybrid_layer_pattern=M*{'B' * count} model.kv_lora_rank={RANK} {more}")


def test_a_new_gpu_is_checked_planned_and_tuned(x900, capsys):
    line = f"{DENSE} target.gpu=x900"
    assert not check(resolved(f"{DENSE} -mb 3 -gb 96")).ok
    assert check(resolved(f"{line} -mb 3 -gb 96")).ok
    usual, doubled = plan(resolved(DENSE)), plan(resolved(line))
    assert doubled.parts_s["matmuls"] == pytest.approx(usual.parts_s["matmuls"] / 2, rel=0.02)
    assert any("x900" in caveat and "h100" in caveat for caveat in doubled.caveats)
    assert cli.main(["tune", *line.split(), "--json"]) == 0
    assert all(one["gpu"] == "x900" and one["capacity_gib"] == 160 for one in json.loads(capsys.readouterr().out))


def test_a_gpu_with_only_the_required_fields_has_a_plan(monkeypatch):
    monkeypatch.setitem(GPUS, "bare", Gpu("Rubin", (10, 7), 200.0, 3000, 4, 16))
    assert plan(resolved("llama3_8b_pretrain_8gpu_gb300_nvfp4 target.gpu=bare")).step_s > 0


def test_an_unknown_layer_is_refused():
    assert "hybrid-pattern" in {problem.rule for problem in check(layers(2)).errors}


def test_a_new_layer_is_counted_and_planned(bottleneck):
    few, many = (plan(layers(count, "-tp 1 --cuda_graph_impl none")) for count in (2, 12))
    assert parameter_count(many.config) - parameter_count(few.config) == 10 * (2 * HIDDEN * RANK + HIDDEN)
    assert flops_per_token(many.config) - flops_per_token(few.config) == 10 * 6 * 2 * HIDDEN * RANK
    saved = many.memory.ranks[0].activations_gib - few.memory.ranks[0].activations_gib
    assert saved * GIB == pytest.approx(10 * TOKENS * (HIDDEN + RANK) * 2)
    assert many.parts_s["matmuls"] > few.parts_s["matmuls"]
    redone = plan(layers(12, "-tp 1 --cuda_graph_impl none --recompute_modules mlp"))
    assert redone.step_s > many.step_s and redone.memory.peak_allocated_gib < many.memory.peak_allocated_gib
    in_one_bucket = "-tp 1 comm_overlap.overlap_grad_reduce=false"
    (less,), (more,) = (recipe_traffic(layers(count, in_one_bucket).config)[-1].sizes for count in (2, 12))
    assert more - less == 2 * (parameter_count(many.config) - parameter_count(few.config))


def test_a_new_layer_is_checked_shrunk_and_tuned(bottleneck):
    assert check(layers(6)).ok
    for width, rule in ((2047, "bottleneck-width"), (2056, "quantization-alignment")):
        (problem,) = check(layers(6, f"-tp 2 model.kv_lora_rank={width}")).errors
        assert (problem.rule, problem.keys[0]) == (rule, "model.kv_lora_rank") and problem.fix
    wider = ModelSpec(layers(6, "model.kv_lora_rank=4096").config).architecture()
    assert list(differences(ModelSpec(layers(6).config).architecture(), wider)) == ["model.kv_lora_rank"]
    assert resolved(f"{HYBRID} model.hybrid_layer_pattern=M*BB --proxy local").config.model.kv_lora_rank == 16
    found = tune(layers(30), top=3)
    assert len(found) == 3 and all("B" in one.plan.config.model.hybrid_layer_pattern for one in found)
