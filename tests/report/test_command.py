"""The command, and its page in a browser."""

import base64
import gzip
import itertools
import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from support.browser import in_chromium, needs_chromium, printed_pages
from support.training_logs import Log, healthy

from perf_recipes.cli import main
from perf_recipes.config import save_config
from perf_recipes.report import report, to_html, to_text
from perf_recipes.report.text import cut_to
from perf_recipes.resolve import resolve

MARKUP = "<img src=x onerror=alert(1)><b>$_$ &amp;"
NCCL = """\
# Collective test starting: all_reduce_perf
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
 17179869184    4294967296     float     sum      -1    62500  274.88  481.04      0    62500  274.88  481.04      0
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 481.04
"""


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return healthy().write(tmp_path)


def test_gzip_on_standard_input_needs_neither_torch_nor_matplotlib(log):
    script = (
        "import sys; sys.modules.update(torch=None, matplotlib=None, numpy=None); from perf_recipes.cli import main; "
        "sys.exit(main('report - --json -g h100 -sl 4096'.split()))"
    )
    done = subprocess.run([sys.executable, "-c", script], input=gzip.compress(log.read_bytes()), capture_output=True)
    assert done.returncode == 0, done.stderr
    expected = {"version": 1, "result": "PASSED", "reasons": [], "steps": 50, "step_s": 2.0, "tflops_per_gpu": 500.0}
    expected |= {"goodput": 100 / 110, "tokens_per_s_per_gpu": 512 * 4096 / 2 / 64, "mfu": 500 / 989}
    assert {key: json.loads(done.stdout)[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("--threshold avgStepTimeSec<=2.5", 0, "Criteria met: avgStepTimeSec"),
        ("--threshold avgStepTimeSec=value<1 --threshold avgStepTimeSec<3", 1, "ThresholdViolation"),
        ("--threshold avgStepTime<3", 2, "Did you mean avgStepTimeSec?"),
        ("--threshold fast", 2, "not a threshold"),
        ("--baseline run.log run.log", 0, "Criteria met: the baseline"),
        ("--tolerance 5", 2, "requires --baseline"),
        ("-tp 2", 2, "-tp requires a recipe"),
        ("model.seq_length=8 --recipe llama3_8b_pretrain_8gpu_gb300_bf16 -ng 64 -gb 512", 0, "seq_length=8 (recipe"),
        ("--recipe llama3_8b_pretrain_8gpu_gb300_bf16 -ng 64", 1, "global_batch_size is 512 in the log, not 1024"),
        ("--html run.log", 2, "would overwrite"),
        ("--html nowhere/page.html", 2, "directory nowhere for --html does not exist"),
        ("absent.log", 2, "absent.log cannot be read"),
        ("empty", 2, "not a run directory"),
        ("--fabric nccl.log --min-busbw 480", 0, "PASSED"),
        ("--fabric nccl.log --min-busbw 490", 1, "under 490"),
        ("--fabric nccl.log --threshold busBandwidthGBps>=480", 0, "PASSED"),
        ("--min-busbw 480", 2, "Add --fabric"),
        ("-sl 4096 --threshold tokensPerSecPerGPU>=16000", 0, "Criteria met: tokensPerSecPerGPU"),
        ("-sl 4096 --threshold tokensPerSecPerGPU>=17000", 1, "tokensPerSecPerGPU is 16384"),
        ("--threshold publishedRatio>=0.9", 1, "cannot be measured from this input"),
        ("--fabric nccl.log -g h100 --threshold busBandwidthGBps>=490", 1, "busBandwidthGBps is 481.04"),
    ],
)
def test_statuses(log, capsys, words, status, said):
    log.with_name("nccl.log").write_text(NCCL)
    log.with_name("empty").mkdir()
    before = log.read_text()
    assert main(["report", "run.log", *words.split()]) == status
    assert said in "".join(capsys.readouterr())
    assert log.read_text() == before


def test_the_page_names_its_extra(log, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["report", "run.log", "--html", "page.html"]) == 2
    assert "perf-recipes[html]" in capsys.readouterr().err


@needs_chromium
def test_the_page_stands_alone_and_markup_stays_text(log, tmp_path):
    failed = Log(batch=256).raw(f"  save ...... {MARKUP}1").start().steps(1, 30).raw(f"ValueError: {MARKUP}2")
    name = failed.write(tmp_path, f"{MARKUP}3.log").name
    Log().raw("  save ...... here", *healthy().lines).write(tmp_path)
    (tmp_path / f"{MARKUP}4").write_text(NCCL)
    assert main(["report", "run.log", name, "--fabric", f"{MARKUP}4", "--html", "page.html"]) == 1
    document, console = in_chromium(page := tmp_path / "page.html")
    assert console == []
    assert list(document.images) == ["Loss", "Step time", "Where the time went"]
    for source in document.images.values():
        picture = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        assert len(picture.findall(".//{*}path")) > 10
    assert all(f"{MARKUP}{number}" in document.text for number in range(1, 5))

    # The page's policy turns anything that it would fetch or run into a console error, so that check can fail.
    (control := tmp_path / "control.html").write_text(page.read_text() + '<img src="beside.png">')
    assert in_chromium(control)[1]


@needs_chromium
def test_nine_runs_of_different_models_fit_a_terminal_and_a_few_pages(tmp_path):
    models = ["llama3_8b_pretrain_8gpu_gb300_bf16", "qwen3_30b_a3b_pretrain_8gpu_gb300_bf16"]
    models.append("nemotron_3_nano_pretrain_8gpu_gb300_bf16")
    folders = []
    for name, gpus in itertools.product(models, (8, 32, 64)):
        cfg = resolve([name, "-ng", str(gpus)]).config
        (folder := tmp_path / f"{name}-{gpus}").mkdir()
        Log(batch=cfg.train.global_batch_size, world=gpus).start().steps(1, 50, 12 + gpus / 50).write(
            folder, "train.log"
        )
        save_config(cfg, folder / "config.yaml")
        folders.append(folder)
    found = report(folders)
    table = to_text(found).split("\n\n")[-2]
    assert max(map(len, table.splitlines())) <= 120 and "target.num_gpus: 8 (A, D, G); 32 (B, E, H)" in table
    (page := tmp_path / "page.html").write_text(to_html(found))
    document, _ = in_chromium(page)
    assert "Scaling" in document.images and all(folder.name in document.text for folder in folders)
    assert printed_pages(page) <= 4


def test_long_values_are_cut_where_they_do_not_differ():
    names = [f"deepseek_v3_pretrain_4gpu_vrnvl72_{precision}_proxy" for precision in ("fp8mx", "nvfp4")]
    assert cut_to(32, names) == ["...rain_4gpu_vrnvl72_fp8mx_proxy", "...rain_4gpu_vrnvl72_nvfp4_proxy"]
    assert len(set(cut_to(10, ["a" * 40 + "x", "a" * 40 + "y", "b"]))) == 3
