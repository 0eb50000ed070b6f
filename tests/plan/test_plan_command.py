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
from perf_recipes.plan import calibrate, plan, tune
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
    assert "Suggested fix" in err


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


def test_runs_that_lean_on_other_resources_calibrate_each_apart(tmp_path):
    slower = {"matmuls": 1.3, "attention": 1.3, "host": 2.5} | dict.fromkeys(("tp", "cp", "ep", "pp", "dp"), 0.6)

    def truth(words):
        parts = plan(resolved(words)).parts_s
        own = {name: seconds for name, seconds in parts.items() if name not in ("bubble", "stragglers")}
        return sum(parts.values()) * sum(slower.get(name, 1) * one for name, one in own.items()) / sum(own.values())

    qwen = "qwen3_30b_a3b_pretrain_8gpu_b200_bf16"
    lines = [
        qwen,
        f"{qwen} -ng 16 -ep 16",
        f"{qwen} -sl 1024 --cuda_graph_impl none",
        "llama3_8b_pretrain_8gpu_b200_bf16",
    ]
    fitted = calibrate([run_folder(tmp_path / str(n), line, [truth(line)] * 9) for n, line in enumerate(lines)])
    assert fitted.factors == pytest.approx({"matmul": 1.3, "memory": 1, "host": 2.5, "network": 0.6}, rel=0.15)
    unseen = f"{qwen} -ng 32 -ep 32 -sl 2048 --cuda_graph_impl none"
    assert plan(resolved(unseen), fitted).step_s == pytest.approx(truth(unseen), rel=0.03)
    assert plan(resolved(unseen)).step_s * fitted.scale != pytest.approx(truth(unseen), rel=0.15)


def test_a_run_that_measured_its_memory_calibrates_that_and_the_verdict(tmp_path):
    usual = plan(resolved(LLAMA))
    folder = run_folder(tmp_path / "a", LLAMA, [usual.step_s] * 9)
    assert plan(resolved(LLAMA), calibrate(folder)).memory == usual.memory
    with (folder / "metrics.jsonl").open("a") as metrics:
        for step, allocated, reserved in ((1, 100, 101), (8, "many", None), (10, 170, 181)):
            peaks = {"peak_memory_gib": allocated, "peak_memory_reserved_gib": reserved}
            metrics.write("\n" + json.dumps({"step": step, "step_s": usual.step_s} | peaks))
    found = plan(resolved(LLAMA), fitted := calibrate(folder))
    assert (found.memory.peak_allocated_gib, found.memory.peak_reserved_gib) == pytest.approx((170, 181))
    assert (usual.memory.verdict, found.memory.verdict) == ("fits", "too close to call")
    assert tune(resolved(LLAMA), 1, fitted)[0].plan.fits


def test_near_the_limit_it_is_too_close_to_call(capsys):
    nano = "nemotron_3_nano_pretrain_16gpu_h100_bf16 -gb 16 model.recompute_modules=[moe_act]"
    assert main(["plan", *nano.split()]) == 0
    assert "\nTOO CLOSE TO CALL. The highest-memory rank needs" in capsys.readouterr().out
    assert [plan(resolved(nano)).to_json()[key] for key in ("fits", "verdict")] == [False, "too close to call"]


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
        ("--calibrate absent", "not a run directory"),
        ("--calibrate short", "too few"),
        ("--calibrate cpu", "cannot calibrate predictions for gb200"),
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
