"""Every key is ours, passed on to Megatron-Core, or not acted on, and `check` treats each accordingly."""

import fnmatch
import json
import sys

import pytest
from support import differential, key_sweep
from support.command_lines import LLAMA, resolved
from support.commands import ROOT, run
from support.key_values import KEYS, values
from support.mistakes import H100, QWEN

from perf_recipes import catalog
from perf_recipes.checks import check, companions
from perf_recipes.cli import main, run_script
from perf_recipes.config import ConfigContainer, load_config, save_config
from perf_recipes.config.megatron import foreign_settings
from perf_recipes.config.megatron_fields import FIELDS
from perf_recipes.config.spellings import ALIASES, REFUSED
from perf_recipes.config.standing import IGNORED, OURS, PASSED_ON
from perf_recipes.plan import plan
from perf_recipes.resolve import Resolution, derive, resolve
from perf_recipes.resolve.explain import explain


def shared(name, part):
    path = ROOT.parent / "shared/cases" / name
    return json.loads(path.read_text())[part] if path.exists() else []


def test_every_field_of_megatron_core_has_exactly_one_standing():
    """Another test holds FIELDS to the installed version, so a field that a new one adds fails here."""
    listed = [*ConfigContainer().flat(aliases=False), *ALIASES, *REFUSED, *OURS, *PASSED_ON, *IGNORED]
    assert [key for key in FIELDS if listed.count(key) != 1] == []
    assert {*OURS, *PASSED_ON, *IGNORED} <= set(FIELDS)


def test_every_pattern_of_keys_that_need_a_companion_matches_a_key():
    patterns = {pattern for one in companions.companions(ConfigContainer()) for pattern in one.keys}
    assert [pattern for pattern in patterns if not fnmatch.filter(KEYS, pattern)] == []


def test_an_untouched_recipe_uses_only_our_keys_and_reports_no_change():
    unreported = {}
    for recipe in catalog.list_recipes():
        resolution = resolve([recipe.name], environ={})
        assert (recipe.name, explain(resolution), foreign_settings(resolution.config)) == (recipe.name, [], {})
        before, after = resolution.original.flat(aliases=False), resolution.config.flat(aliases=False)
        settled = {key for key in after if after[key] != before.get(key) and not key.startswith("env_vars.")}
        if not resolution.config.ddp.use_megatron_fsdp:  # A new rule must not change a recipe unnoticed.
            assert settled <= {"comm_overlap.tp_comm_overlap", "optimizer.use_precision_aware_optimizer"}, recipe.name
        unreported[recipe.name] = len(settled)
    assert sum(unreported.values()) == 213


def test_a_change_reads_as_key_then_values_then_reason():
    assert explain(resolved("llama3_70b_pretrain_64gpu_h100_fp8cs -tp 1"))[:3] == [
        "Changed from the recipe:",
        "  model.sequence_parallel: true -> false (follows model.tensor_model_parallel_size)",
        "  comm_overlap.tp_comm_overlap: true -> false (requires sequence parallelism)",
    ]


def test_no_key_that_nothing_acts_on_is_accepted_in_silence():
    for key, ignored in IGNORED.items():
        findings = check(resolved(f"{LLAMA} {key}={values(key)[0]}"), ask_megatron=False)
        (problem,) = findings.errors if ignored.matters else findings.warnings
        assert problem.keys == (key,) and ignored.why in problem.message


def test_a_saved_config_with_such_a_key_opens_and_is_refused(tmp_path):
    cfg = catalog.load_recipe(LLAMA)
    cfg.model.apply_residual_connection_post_layernorm = True
    save_config(cfg, tmp_path / "config.yaml")
    (error,) = check(derive(Resolution(load_config(tmp_path / "config.yaml"), saved=True), environ={})).errors
    assert error.fix == ("model.apply_residual_connection_post_layernorm=false",)


def test_megatron_core_is_asked_and_only_the_key_that_it_refuses_is_blamed():
    (error,) = check(resolved(f"{H100} model.softmax_scale=0.1 model.overlap_p2p_comm_warmup_flush=true")).errors
    assert (error.rule, error.keys) == ("megatron-core", ("model.overlap_p2p_comm_warmup_flush",))
    assert error.fix == ("model.overlap_p2p_comm_warmup_flush=false",) and "warmup and flush" in error.message
    findings = check(resolved(f"{H100} model.softmax_scale=0.1"))
    assert (findings.errors, findings.warnings) == ([], [])


@pytest.mark.parametrize(
    "command",
    [["check"], ["launch", "slurm", "-a", "lab", "-p", "batch"], ["--dryrun"]],
    ids=lambda command: command[0],
)
def test_each_command_refuses_or_says_what_it_could_not_check(command, capsys, monkeypatch):
    entry = run_script.main if command == ["--dryrun"] else main
    words = [*command, H100, "model.no_rope_freq=5"]
    assert entry(words) == 2
    assert "Megatron-Core refuses model.no_rope_freq=5" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "torch", None)
    assert entry(words) == 0
    out, err = capsys.readouterr()
    assert "Not checked: model.no_rope_freq=5" in err and "[rehearse]" in err
    if command == ["check"]:
        assert out.startswith("INCOMPLETE:") and "OK" not in out
        entry([*words, "--json"])
        assert json.loads(capsys.readouterr().out)["unchecked"] == ["model.no_rope_freq"]


def test_the_portable_backend_is_asked_without_a_gpu():
    line = f"{QWEN} --proxy local model.moe_z_loss_coeff=0.1"
    assert check(resolved(line)).ok and not check(resolved(line)).unchecked
    assert [error.rule for error in check(resolved(f"{line} model.no_rope_freq=3")).errors] == ["megatron-core"]


def test_our_own_keys_start_no_process_and_load_no_torch():
    program = (
        "import subprocess, sys; from perf_recipes.cli import main; subprocess.Popen = None; "
        f"status = main('check {QWEN} --use_tokendrop true --deterministic model.softmax_scale=null'.split()); "
        "sys.exit(status or 'torch' in sys.modules)"
    )
    done = run(sys.executable, "-c", program)
    assert done.returncode == 0 and "OK:" in done.stdout, done.stderr


def test_plan_names_the_keys_that_it_does_not_model():
    (caveat,) = [
        text for text in plan(resolved(f"{H100} model.fp32_residual_connection=true")).caveats if "Not mod" in text
    ]
    assert "model.fp32_residual_connection" in caveat


def test_a_sample_of_the_key_sweep():
    lines = [line for line in key_sweep.pairs(240, seed=1) if "_h100_" in line]  # which share a warm process
    found = key_sweep.sweep([case.line for case in differential.resolved_cases(lines) if case.process == (9,)], 1)
    assert differential.disagreements(found) == []
    assert min(key_sweep.asked(found), sum(bool(case.rules) for case in found)) >= 5


def test_the_shared_configs_on_which_megatron_core_raises():
    """Each is refused, unless the inherited value that was in the way has been changed."""
    cases = [
        differential.Case(case["id"], resolve(case["args"], environ={}))
        for case in shared("upstream_raises.json", "cases")
    ]
    if not cases:
        pytest.skip("needs the shared cases")
    for case in sorted(cases, key=lambda case: str(case.process)):
        findings = check(case.resolution)
        if findings.ok:
            is_our_default = not case.resolution.changed(*case.resolution.typed)
            assert (case.resolution.adapted or is_our_default) and not findings.unchecked, case.line
            assert key_sweep.config_errors([case.cfg]) == [None], case.line


ACTING = {
    "experimental_attention_variant",
    "qk_clip",
    "qk_clip_threshold",
    "qk_clip_alpha",
    "use_mup",
    "log_max_attention_logit",
    "log_num_zeros_in_grad",
}


def test_the_shared_ignored_keys():
    """tests/runtime/test_passed_on_keys.py shows that those which are accepted act."""
    if not (cases := shared("ignored_keys.json", "keys")):
        pytest.skip("needs the shared cases")
    for case in cases:
        resolution = resolve([case["recipe"], f"{case['key']}={case['value']}", *case["also"]], environ={})
        findings = check(resolution, ask_megatron=False)
        if case["key"].partition(".")[2] in ACTING:
            assert findings.ok, findings.errors
        else:
            said = findings.errors + findings.warnings * (not case["matters"])
            assert case["key"] in [problem.keys[0] for problem in said]
