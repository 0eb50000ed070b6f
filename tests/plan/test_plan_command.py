"""`plan` as a user meets it, with its calibration and its place in `report`."""

import base64
import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from support.training_logs import healthy

from perf_recipes.cli import main
from perf_recipes.config import save_config
from perf_recipes.plan import calibrate, plan
from perf_recipes.report import Job, report, to_text
from perf_recipes.resolve import resolve

LLAMA = "llama3_70b_pretrain_64gpu_gb200_fp8mx"


def resolved(words):
    return resolve(words.split(), environ={})


def run_folder(path, words, times):
    path.mkdir()
    save_config(resolved(words).config, path / "config.yaml")
    lines = [json.dumps({"step": step, "step_s": seconds}) for step, seconds in enumerate(times, start=1)]
    (path / "metrics.jsonl").write_text("\n".join(lines) + '\n{"step": 9')
    return path


def test_json_needs_only_the_base_install():
    script = (
        "import sys; sys.modules.update(torch=None, matplotlib=None, numpy=None); from perf_recipes.cli import main; "
        f"sys.exit(main('plan {LLAMA} --json'.split()))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["version"], found["fits"], len(found["ranks"])) == (1, True, 4)
    assert found["peak_allocated_gib"] < found["peak_reserved_gib"] < 185
    assert found["step_range_s"][0] < found["step_s"] < found["step_range_s"][1]
    assert sum(found["time_s"].values()) == pytest.approx(found["step_s"])
    assert found["tokens_per_s_per_gpu"] == pytest.approx(256 * 8192 / 64 / found["step_s"])


def test_what_does_not_fit_still_gets_its_plan(capsys):
    assert main(["plan", LLAMA, "-mb", "8"]) == 0
    out, err = capsys.readouterr()
    assert "DOES NOT FIT" in out
    assert "What passes" in err


def test_the_page_holds_three_plots_and_fetches_nothing(tmp_path):
    assert main(["plan", LLAMA, "--html", str(tmp_path / "plan.html")]) == 0
    page = (tmp_path / "plan.html").read_text()
    plots = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    assert [ElementTree.fromstring(base64.b64decode(plot)).tag[-3:] for plot in plots] == ["svg"] * 3
    assert "Pipeline timeline" in page
    assert not re.search("<script|https?:", page)


def test_a_calibration_returns_the_runs_time_and_scales_the_others(tmp_path):
    own = plan(resolved(LLAMA)).step_s
    fitted = calibrate(run_folder(tmp_path / "a", LLAMA, [90] * 5 + [1.5 * own] * 6 + [70]))
    assert plan(resolved(LLAMA), fitted).step_s == pytest.approx(1.5 * own)
    other = resolved(f"{LLAMA} -tp 4")
    assert plan(other, fitted).step_s == pytest.approx(1.5 * plan(other).step_s)
    assert calibrate([tmp_path / "a", run_folder(tmp_path / "b", LLAMA, [6 * own] * 9)]).scale == pytest.approx(3)


def test_a_cpu_run_calibrates_its_proxy(tmp_path, capsys):
    folder = run_folder(tmp_path / "cpu", f"{LLAMA} --proxy local", [0.25] * 12)
    assert main(["plan", LLAMA, "--proxy", "local", "--calibrate", str(folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["step_s"] == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("-tp 3", "needs a multiple of"),
        ("-ng 60 --force", "needs a multiple of"),
        ("target.gpu=null", "names no GPU"),
        ("--calibrate absent", "not a run folder"),
        ("--calibrate short", "too few"),
        ("--calibrate cpu", "says nothing of gb200"),
        ("--html cpu/config.yaml", "would overwrite"),
    ],
)
def test_bad_input_is_a_sentence(words, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_folder(tmp_path / "short", LLAMA, [9.0])
    run_folder(tmp_path / "cpu", f"{LLAMA} --proxy local", [0.25] * 12)
    assert main(["plan", LLAMA, *words.split()]) == 2
    assert said in capsys.readouterr().err


def test_report_shows_the_prediction_beside_the_measurement(tmp_path):
    expected, log = plan(resolved(LLAMA)).step_s, healthy(20.0, batch=256).write(tmp_path)
    result = report(log, job=Job(resolved(LLAMA).config))
    predicted = result.to_json()["runs"][0]["predicted"]
    assert (predicted["step_s"], predicted["ratio"]) == pytest.approx((expected, 20 / expected))
    assert re.search(r"Step time +20\.00 s.*\n +Predicted step .*outside that range", to_text(result), re.DOTALL)
    assert report(log).to_json()["runs"][0]["predicted"]["step_s"] is None
