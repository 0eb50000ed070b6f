"""The comparison with Megatron-Bridge finds each kind of difference, and explains only those in its table."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
from comparison import known
from comparison.cases import case
from comparison.outcome import outcome
from comparison.trace import START_UP, STEADY, Event, Phase, Trace

from perf_recipes.catalog import list_recipes
from perf_recipes.rehearsal.processes import RehearsalError

ROOT = Path(__file__).parents[2]
CASE = case("llama3_8b_pretrain_8gpu_h100_bf16", "shallow")
GEMM = Event("kernel", "gemm", "bfloat16<8x8>", "the default stream", "linear")
SEND = Event("collective", "send", "bfloat16<8x8>", "the default stream", "schedule")
WAIT = Event("wait", "send", "", "the default stream", "schedule")
SCALE = Event("op", "ones.default", "[[1]]", "the default stream", "megatron.core.schedules._compute_loss_scale")
THEIRS = Trace(
    facts={"model.deallocate_pipeline_outputs": "False", "model.recompute_modules": "[]", "env_vars.A": "1"},
    phases={START_UP: Phase(), STEADY: Phase([GEMM, SEND, SCALE], host_reads=3, collectives=4, peak_bytes=1000)},
)


def compared(change):
    ours = copy.deepcopy(THEIRS)
    change(ours, ours.phases[STEADY])
    return outcome(CASE, {0: ours}, {0: THEIRS})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda trace, step: trace.facts.update({"model.deallocate_pipeline_outputs": "True"}), "ours True"),
        (lambda trace, step: trace.facts.pop("env_vars.A"), "env_vars.A: ours None, Bridge's 1"),
        (lambda trace, step: step.library.insert(2, WAIT), "steady step: wait send"),
        (lambda trace, step: step.library.remove(GEMM), "steady step: kernel gemm"),
        (lambda trace, step: step.library.reverse(), "order of calls"),
        (lambda trace, step: step.library.append(SCALE), "ours 2 times, Bridge's 1 times"),
        (lambda trace, step: step.library.__setitem__(1, SEND._replace(stream="stream 1")), "on stream 1"),
        (lambda trace, step: step.loop.append(GEMM), "the loop's own kernels"),
        (lambda trace, step: trace.phases[START_UP].library.append(GEMM), "start-up: kernel gemm"),
        (lambda trace, step: setattr(step, "host_reads", 4), "host reads: ours 4, Bridge's 3"),
        (lambda trace, step: setattr(step, "collectives", 5), "collectives: ours 5, Bridge's 4"),
        (lambda trace, step: setattr(step, "peak_bytes", 1011), "peak memory"),
    ],
)
def test_a_difference_is_unexplained(change, named):
    assert named in " ".join(compared(change).unexplained)


def test_less_work_and_idle_settings_pass():
    def change(trace, step):
        trace.facts["model.recompute_modules"] = "[core_attn]"
        step.library.remove(SCALE)
        step.host_reads, step.peak_bytes = 1, 1010

    found = compared(change)
    assert (found.unexplained, found.host_reads) == ([], {"ours": 1, "bridge": 3})
    assert [text.partition(":")[0] for text in found.explained] == ["Idle settings", "Loss scales"]


def test_a_loop_that_fails_is_no_agreement():
    found = outcome(CASE, {0: THEIRS}, {0: RehearsalError("KeyError: 1")})
    assert (found.unexplained, found.host_reads["bridge"]) == (["rank 0: Bridge's loop failed: KeyError: 1"], None)


def test_every_row_is_in_the_manuals_table_and_every_pattern_names_a_recipe():
    table = re.findall(r"^\| \*\*(.+?)\*\* \|", (ROOT / "docs/bridge.md").read_text(), re.MULTILINE)
    assert sorted(table) == sorted(known.ROWS)
    for pattern in (pattern for by_recipe in known.ADOPTED.values() for pattern in by_recipe):
        assert any(re.fullmatch(pattern, recipe.name) for recipe in list_recipes()), pattern


def test_an_unknown_recipe_is_bad_input():
    command = [sys.executable, ROOT / "benchmarks/against_bridge.py", "llama3_8b_pretrain_8gpu_h100_bf17"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "llama3_8b_pretrain_8gpu_h100_bf16" in done.stderr
