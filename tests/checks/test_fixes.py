"""Every rule fires, and the fix that it offers passes when a user types it."""

import pytest
from support.command_lines import DEEPSEEK, LLAMA, resolved
from support.mistakes import EXPORTED, MISTAKES

from perf_recipes.checks import check
from perf_recipes.findings import RULES, Rule

# The remedy is a choice that only the user can make, or is in the shell.
WITHOUT_FIX = {
    "hybrid-pattern",
    "per-layer-list",
    "unread-layer-list",
    "whole-nodes",
    "data-source",
    "proxy-of-pretrained",
    *EXPORTED,
}
NEED_FILES = {"data-size", "data-repeats"}  # test_indexed.py has their cases.


def test_every_rule_has_a_case():
    declared = set(RULES) - {"bottleneck-width"}  # which the test of a new kind of layer may have added
    assert declared - set(MISTAKES) == {"input", "world-size", "layout-syntax", "unchecked", *NEED_FILES}


def test_a_rule_cannot_be_declared_twice_in_different_ways():
    with pytest.raises(ValueError, match="already named batch-size"):
        Rule("batch-size", "policy")


@pytest.mark.parametrize("rule", MISTAKES)
def test_the_rule_fires_and_its_fix_passes(rule):
    line, exported = MISTAKES[rule], EXPORTED.get(rule, {})
    findings = check(resolved(line, **exported))
    problem = next(problem for problem in findings.errors + findings.warnings if problem.rule == rule)
    if problem.is_warning and not problem.fix:
        assert findings.ok
        return
    assert bool(problem.fix) == (rule not in WITHOUT_FIX)
    if problem.fix:
        after = check(resolved(" ".join([line, *(f"'{word}'" for word in problem.fix)]), **exported))
        assert after.errors == []
        assert rule not in [warning.rule for warning in after.warnings]


def test_advice_that_would_break_another_rule_is_completed():
    (error,) = check(resolved("llama3_8b_pretrain_8gpu_gb300_fp8mx -tp 2 model.ffn_hidden_size=101")).errors
    assert error.fix == ("model.ffn_hidden_size=64",)
    assert error.message.endswith("Suggested fix: model.ffn_hidden_size=64")


def test_force_makes_errors_loud_warnings_but_not_a_wrong_world_size():
    resolution = resolved(f"{DEEPSEEK} --moe_flex_dispatcher_backend deepep -gb 100 --force")
    findings = check(resolution)
    assert findings.ok
    assert [warning.message.split(";")[0] for warning in findings.warnings] == [
        "FORCED past the rule batch-size",
        "FORCED past the rule deepep-on-racks",
    ]
    assert [error.rule for error in check(resolution, world_size=8).errors] == ["world-size"]


def test_indexed_data_that_is_missing_here_stops_only_a_run():
    resolution = resolved(f"{LLAMA} --data c4 --c4_root data/ --c4_train_shards 6 7 --index_mapping_dir cache")
    dataset = resolution.config.dataset
    assert (dataset.kind, dataset.path_to_cache) == ("indexed", "cache")
    assert dataset.paths == ["data/c4-train.en_6_text_document", "data/c4-train.en_7_text_document"]
    assert check(resolution).ok
    assert check(resolution, running=True).errors[0].rule == "data-files"
