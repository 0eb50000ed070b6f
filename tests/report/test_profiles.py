"""Where a step went: constructed traces with known answers, public GPU traces, and a real run with a delay in it."""

import csv
import gzip
import json
import random
import shutil
import sys
import time
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from support import marked_rehearsal, tiny
from support.commands import metrics, run
from support.jobs import finish
from support.nccl_logs import SHARED
from support.quantized import quantized
from support.rehearsals import shortened
from support.runs import trainer

from perf_recipes import train
from perf_recipes.cli import main
from perf_recipes.rehearsal.processes import run_in_rehearsal
from perf_recipes.report import read_profile, report, to_html, to_text
from perf_recipes.report.profiles.breakdown import profile_of
from perf_recipes.report.profiles.trace import read_trace
from perf_recipes.runtime.watching.marking import marked

TRACES = SHARED / "traces"
needs_traces = pytest.mark.skipif(not TRACES.exists(), reason="needs the shared traces")
GEMM, NCCL = "nvjet_tst_128x256_64x4_2x1_v_bz_TNT", "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"
SLOWED, DELAY_S = "decoder.layers.1.mlp.experts", 0.4


def event(category, name, start, end, tid=1, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 9,
        "tid": tid,
        "ts": start,
        "dur": end - start,
        "args": args,
    }


def kernel(name, start, end, launched=0, tid=1):
    shared = {"correlation": hash((name, start)) % 10**9}
    launch = event("cuda_runtime", "cudaLaunchKernel", launched, launched + 0.5, tid, **shared)
    return [launch, event("kernel", name, start, end, 7, **shared) | {"pid": 0}]


def write(folder, events, name="trace.json"):
    (path := folder / name).write_text(json.dumps({"traceEvents": events}))
    return path


def microseconds(seconds):
    return {key: round(value * 1e6, 3) for key, value in seconds.items() if value}


def test_a_gpu_step_with_a_known_answer(tmp_path):
    events = [
        event("user_annotation", "step 3", 0, 100),
        event("user_annotation", "module: layer.mlp.experts", 1, 25),
        event("cpu_op", "Linear", 2, 5),
        {"ph": "s", "cat": "fwdbwd", "id": 1, "pid": 9, "tid": 1, "ts": 2},
        *kernel(GEMM, 5, 15, launched=3),
        *kernel(GEMM, 25, 45, launched=25.5),
        *kernel(NCCL, 40, 60, launched=26),
        event("cpu_op", "autograd::engine::evaluate_function: LinearBackward", 30, 40, tid=2),
        event("cpu_op", "LinearBackward", 31, 39, tid=2),
        {"ph": "f", "cat": "fwdbwd", "id": 1, "pid": 9, "tid": 2, "ts": 31},
        *kernel(GEMM, 60, 80, launched=32, tid=2),
        *kernel("<b>mystery</b>", 80, 87, launched=50),
        event("user_annotation", "optimizer", 60, 70),
        *kernel("at::native::multi_tensor_apply_kernel", 90, 104, launched=61),
    ]
    found = read_profile(write(tmp_path, events))
    expected = {"experts": 30, "matmuls": 20, "communication": 15, "unrecognized": 7, "optimizer": 14, "idle": 18}
    assert microseconds(found.parts_s) == expected
    assert found.modules_s == {"layer.mlp.experts": pytest.approx((24e-6, 20e-6))}  # the GPU idled for 14 of the 24
    assert (found.steps, found.communication_s, found.adds_up) == ((3,), pytest.approx(20e-6), None)
    assert main(["report", str(tmp_path / "trace.json"), "--html", str(tmp_path / "page.html")]) == 0
    assert "&lt;b&gt;mystery" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("seed", range(10))
def test_overlapping_kernels_equal_a_count_of_each_microsecond(seed, tmp_path):
    rng, events, running = (
        random.Random(seed),
        [event("user_annotation", "ProfilerStep#1", 0, 300)],
        {GEMM: set(), NCCL: set()},
    )
    for _ in range(rng.randint(1, 30)):
        name, start, length = rng.choice([GEMM, NCCL]), rng.randrange(260), rng.randrange(40)
        events += kernel(name, start, start + length)
        running[name].update(range(start, start + length))
    rng.shuffle(events)
    expected = Counter(
        "matmuls" if t in running[GEMM] else "communication" if t in running[NCCL] else "idle" for t in range(300)
    )
    assert microseconds(read_profile(write(tmp_path, events)).parts_s) == expected


@pytest.mark.parametrize(
    "text",
    [
        '{"traceEvents": []}',
        '{"traceEvents": [{"ph": "X", "cat": "kernel", "ts": 1, "d',
        '{"traceEvents": [{"ph": "X", "cat": "kernel", "ts": "soon", "dur": 1}]}',
        '{"traceEvents": [{"ph": "X", "cat": "kernel", "ts": 1e999, "dur": 1}]}',
        '{"traceEvents": [{"ph": "X", "cat": "kernel", "ts": 1, "dur": 0}]}',
        '{"traceEvents": [1]}',
    ],
)
def test_a_damaged_trace_is_bad_input(text, tmp_path, capsys):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(text.encode()))
    assert main(["report", str(tmp_path / "a.json.gz")]) == 2
    assert "a.json.gz" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["--threshold", "goodputRatio>=0.9"], ["-ng", "8"], [__file__]])
def test_a_trace_is_not_judged(words, tmp_path, capsys):
    assert main(["report", str(write(tmp_path, kernel(GEMM, 0, 5))), *words]) == 2
    assert "trace" in capsys.readouterr().err.replace(str(tmp_path), "").replace("trace.json", "")


@needs_traces
@pytest.mark.parametrize("name", ["h100-qwen", "mi300-qwen", "mi210-kernels-only", "sglang"])
def test_public_traces_give_the_figures_of_tracelens(name):
    """It counts from the first kernel to the last, and only those whose launch is in the trace."""
    trace = read_trace(TRACES / f"tracelens-{name}.json.gz")
    launched, trace.ranges = {launch.correlation for launch in trace.launches}, []
    trace.kernels = [one for one in trace.kernels if one.correlation in launched or not launched]
    found, rows = profile_of(trace, name), csv.DictReader((TRACES / f"tracelens-{name}.csv").read_text().splitlines())
    theirs = {row["type"]: float(row["time ms"]) / 1e3 for row in rows}
    assert (found.step_s, found.parts_s["idle"]) == pytest.approx((theirs["total_time"], theirs["idle_time"]), rel=1e-3)


@needs_traces
def test_deepseeks_training_trace_hides_its_communication():
    """Its authors published it to show that."""
    found = read_profile(TRACES / "deepseek-train.json.gz")
    assert found.device == "NVIDIA H800" and found.communication_s > 0.8 * found.step_s
    assert found.parts_s["communication"] < 0.05 * found.step_s > found.parts_s["unrecognized"]
    assert min(found.parts_s[part] for part in ("matmuls", "experts", "attention", "quantizing")) > 0.05 * found.step_s


class Delay:
    """Sleeps in one module, once in the forward pass and once in the backward."""

    def on_train_start(self, context):
        experts = context.model[0].module.get_submodule(SLOWED)
        activation = experts.activation
        experts.activation = lambda *arguments: _Sleep.apply(activation(*arguments))


class _Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        time.sleep(DELAY_S)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        time.sleep(DELAY_S)
        return grad


def small(**model):
    cfg = tiny.qwen()
    cfg.model.update(num_layers=2, **model)
    cfg.train.update(train_iters=1, global_batch_size=2)
    cfg.profiling.update(use_pytorch_profiler=True, profile_step_start=0, profile_step_end=1)
    return cfg


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, cfg = tmp_path_factory.mktemp("profiled"), small()
    cfg.target.gpu, cfg.train.train_iters = "h100", 2
    cfg.profiling.update(profile_step_start=1, profile_step_end=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        train(cfg, folder / "plain")
        train(cfg, folder / "slowed", callbacks=[Delay()])
    return folder / "plain", folder / "slowed"


@pytest.mark.sweep
def test_the_parts_add_up_to_the_logged_step(runs):
    assert report(runs[1]).runs[0].profiles[0].adds_up


def test_a_delay_is_found_in_its_module(runs):
    result = report(runs)
    plain, slowed = (one["profiles"][0] for one in result.to_json()["runs"])
    assert slowed["logged_step_s"] == metrics(runs[1])[1]["step_s"]
    assert next(iter(slowed["modules_s"])) == SLOWED
    assert min(slowed["modules_s"][SLOWED].values()) >= DELAY_S and slowed["parts_s"]["experts"] >= 2 * DELAY_S
    assert all(plain["parts_s"][part] > 0 for part in ("matmuls", "experts", "attention", "optimizer", "idle"))
    lines = to_text(result).splitlines()
    assert lines[1 + next(at for at, line in enumerate(lines) if "module (forward" in line)].split()[0] == SLOWED
    assert "A predicted on h100" in to_text(result) and f"<td>{SLOWED}</td>" in to_html(result)


@pytest.mark.sweep
@pytest.mark.parametrize("schedule", ["pipeline", "combined"])
def test_each_rank_of_a_quantized_run_is_profiled_under_each_schedule(schedule, tmp_path):
    size = "pipeline_model_parallel_size" if schedule == "pipeline" else "expert_model_parallel_size"
    cfg, words = quantized("qwen", "fp8mx", 2, num_layers=2, **{size: 2}), "-pyp true --profiling_ranks 0,1"
    cfg.mixed_precision.bf16 = cfg.comm_overlap.overlap_moe_expert_parallel_comm = schedule == "combined"
    finish(cfg, tmp_path / "run", *words.split(), "--profiling_start_step=1", "--profiling_stop_step=3", ranks=2)
    first, second = report(tmp_path / "run").runs[0].profiles
    assert first.adds_up and first.steps == second.steps == (2, 3)
    for found in (first, second):
        assert found.parts_s["quantizing"] > 0 < found.parts_s["communication"]
        assert min(found.modules_s["decoder.layers.0.mlp.experts.linear_fc1"]) > 0
        assert {"forward", "backward"} < {one.name for one in read_trace(found.name).ranges}


def test_a_trace_of_another_run_does_not_add_up_and_a_cut_one_fails_nothing(runs, tmp_path):
    shutil.copytree(runs[1], folder := tmp_path / "mixed")
    events = [event("user_annotation", "step 2", 0, 1000), event("cpu_op", "aten::mm", 0, 500)]
    write(folder / "profiles", events, "rank0.pt.trace.json.gz")
    (folder / "profiles/rank1.pt.trace.json.gz").write_bytes(
        (runs[1] / "profiles/rank0.pt.trace.json.gz").read_bytes()[:999]
    )
    (found,) = report(folder).to_json()["runs"]
    assert [one["adds_up"] for one in found["profiles"]] == [False]
    assert [one["kind"] for one in found["findings"]].count("profile") == 2
    assert found["result"] == report(runs[1]).result


def test_reading_a_profile_needs_no_torch(runs):
    code = "import sys; sys.modules['torch'] = None; from perf_recipes.cli import main; main(sys.argv[1:])"
    assert "exposed communication" in run(sys.executable, "-c", code, "report", runs[0]).stdout


@pytest.mark.parametrize(
    "settings",
    [
        {"logger.timing_log_level": 2},
        pytest.param(
            {
                "model.recompute_granularity": "full",
                "model.recompute_method": "uniform",
                "model.recompute_num_layers": 1,
            },
            marks=pytest.mark.sweep,
        ),
    ],
)
def test_marks_add_no_operator_and_are_gone_afterwards(settings):
    cfg = small()
    cfg.train.train_iters = 2
    for key, value in settings.items():
        cfg.set(key, value)

    def step(started, around):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, around:
            record = started.step()
        return Counter([*(one.name() for one in profile.profiler.kineto_results.events()), *record.timers_s])

    with trainer(cfg) as started:
        first, second = step(started, nullcontext()), step(started, nullcontext())
    with trainer(cfg) as started:
        during = step(started, marked(started))
        assert step(started, nullcontext()) == second
    added = {name for name in during - first if not name.startswith("module: ")}
    assert added == {"forward", "backward", "optimizer", "data"} and not first - during


@pytest.mark.sweep
@pytest.mark.parametrize(
    "line",
    [
        "deepseek_v3_pretrain_4gpu_vrnvl72_fp8mx_proxy --num_layers 2",
        "qwen3_30b_a3b_pretrain_8gpu_gb300_bf16 --num_layers 2 --moe_a2a_overlap true --cuda_graph_impl none",
        "llama3_8b_pretrain_8gpu_gb300_fp8cs --num_layers 2 --cuda_graph_impl transformer_engine "
        "--cuda_graph_scope mlp",
    ],
)
def test_marks_do_not_change_the_work_of_the_nvidia_backend(line):
    cfg = shortened(line).config
    plain, with_marks = (run_in_rehearsal(cfg, 0, marked_rehearsal.tallies, flag) for flag in (False, True))
    assert plain == with_marks and plain[0].flops
