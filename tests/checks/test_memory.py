"""`check` refuses a clear overflow, warns where there is doubt, and names a change that fits."""

import pytest
from support.command_lines import DEEPSEEK_MX, LLAMA_FSDP, NANO, SUPER, resolved

from perf_recipes.checks import check
from perf_recipes.memory import estimate_memory

DENSE = "llama3_8b_pretrain_8gpu_h100_bf16"
QUANTIZED = "llama3_70b_pretrain_64gpu_gb300_fp8mx"
OVERFULL = "deepseek_v3_pretrain_64gpu_h100_fp8cs"


def found(line):
    findings = check(resolved(line))
    return [
        (problem.rule, "warning" if problem.is_warning else "error") for problem in findings.errors + findings.warnings
    ]


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        (f"{DENSE} -mb 4", "-mb=1"),
        ("llama3_70b_pretrain_64gpu_h100_bf16 -sl 131072", "model.recompute_granularity=full"),
        ("nemotronh_56b_pretrain_256gpu_b200_bf16", "model.tensor_model_parallel_size=4"),
        (f"{DENSE} -sl 16384", "model.recompute_modules=[mlp]"),
        (f"{DEEPSEEK_MX} -ng 8 -pp 1 -ep 8", "-ng="),
        (f"{DEEPSEEK_MX} -sl 16384", "model."),
        (f"{LLAMA_FSDP} -ol 0", "train.micro_batch_size=1"),
        (f"{NANO} -ep 1", "train.micro_batch_size=1"),
        (f"{SUPER} -ng 8", "-ng="),
    ],
)
def test_the_change_that_is_named_fits_and_passes(line, remedy):
    findings = check(resolved(line))
    (problem,) = findings.errors + findings.warnings
    words = " ".join(problem.fix)
    assert remedy in words and problem.message.endswith(words)
    assert f"{estimate_memory(resolved(line).config).peak_allocated_gib:,.0f} GiB" in problem.message
    assert found(f"{line} {words}") == []
    assert estimate_memory(resolved(f"{line} {words}").config).fits


@pytest.mark.parametrize(
    ("recipe", "lengths", "refused_above"),
    [
        (DENSE, range(8192, 26624, 512), 1.05),
        (f"{QUANTIZED} --cuda_graph_impl transformer_engine", range(6144, 14336, 256), 1.15),
    ],
)
def test_a_growing_sequence_passes_then_warns_then_is_refused_later_where_evidence_is_thin(
    recipe, lengths, refused_above
):
    seen = set()
    for length in lengths:
        estimate = estimate_memory(resolved(line := f"{recipe} -sl {length}").config)
        share = estimate.peak_allocated_gib / estimate.capacity_gib
        expected = "error" if share > refused_above else None if estimate.fits else "warning"
        assert share < 0.9 or not estimate.fits
        if expected not in seen or abs(share - refused_above) < 0.03:
            assert found(line) == ([("memory", expected)] if expected else [])
        seen.add(expected)
    assert seen == {None, "warning", "error"}


def test_a_recipe_of_the_catalogue_is_only_warned_of_until_it_is_made_worse():
    assert found(OVERFULL) == found(f"{OVERFULL} -ms 7") == [("memory", "warning")]
    assert found(f"{OVERFULL} -sl 8192") == [("memory", "error")]
    assert found(f"{OVERFULL} target.recipe=mine") == [("memory", "error")]


def test_a_published_layout_is_only_warned_of_since_its_container_had_another_recipe():
    line = f"{DEEPSEEK_MX} -mb 2"
    (warning,) = check(resolved(line)).warnings
    assert "container 26.04.01" in warning.message
    assert found(f"{line} model.ffn_hidden_size=32768") == found(f"{DEEPSEEK_MX} -mb 4") == [("memory", "error")]


def test_a_cluster_proxy_is_only_as_deep_as_fits():
    assert found("llama31_405b_pretrain_256gpu_gb300_bf16 --proxy 64") == []


def test_the_portable_backend_is_refused_only_for_its_state():
    assert found(f"{DENSE} -mb 4 --backend portable") == [("memory", "warning")]
    assert found(f"{DENSE} --num_layers 128 --backend portable") == [("static-memory", "error")]


def test_force_gets_past_it():
    findings = check(resolved(f"{DENSE} -mb 4 --force"))
    assert findings.ok and findings.warnings[0].message.startswith("FORCED past the rule memory")


def test_what_no_change_can_fit_says_so():
    (error,) = check(resolved(f"{DENSE} --vocab_size 1000000000")).errors
    assert error.fix == () and error.message.endswith("Shrink the model or the sequence.")
