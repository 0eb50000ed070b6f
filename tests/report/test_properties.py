"""What must hold for any log: how it is dressed or split changes nothing, and harm never passes."""

import random

import pytest
from support.training_logs import Log

from perf_recipes import ConfigError
from perf_recipes.report import report

CRASHES = [
    "[rank5]: RuntimeError: CUDA error: an illegal memory access was encountered",
    "[rank9]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
    "Fatal Python error: Segmentation fault",
    "n3:41:97 [2] NCCL WARN NET/IB: Got completion from peer 10.0.0.4<4431> with status=12 opcode=0 len=0",
    "NVRM: Xid (PCI:0009:01:00): 149, NETIR_LINK_EVT Fatal XC0 i0 Link 00 (0x025001c6 0x00000000)",
    "DeepEP timeout check failed: rank = 3, thread = 1, value = 1024",
    "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks have been OOM Killed.",
    "/run.sh: line 4:  4411 Bus error               (core dumped) python train.py",
    "FATAL: the storage driver has lost its lease",
    "thread 'main' panicked at src/reader.rs:88:14",
    "free(): double free detected in tcache 2",
    "worker 12 died unexpectedly",
]
PARTS = [
    lambda rng, line: f"{rng.randrange(64):2}: ",
    lambda rng, line: f"[default{rng.randrange(8)}]:",
    lambda rng, line: f"(worker{rng.randrange(8)}, rank={rng.randrange(8)}, pid={rng.randrange(9999)}, ip=10.0.0.7) ",
    lambda rng, line: f"(RayTrainWorker pid={rng.randrange(99999)}) ",
    lambda rng, line: "nemo-run/0 ",
    lambda rng, line: f"Mar  1 12:00:{rng.randrange(60):02} gpu-{rng.randrange(9)} python[{rng.randrange(999)}]: ",
    lambda rng, line: f"trainer-{rng.randrange(4)}  | ",
    lambda rng, line: f"{line}\t",
    lambda rng, line: "INFO:megatron.training:",
    lambda rng, line: f"<{rng.getrandbits(32):08x}> ",
    lambda rng, line: "".join(rng.choices("abcdxyz0123456789-_/[]():|", k=rng.randint(1, 20))) + " ",
]


def job(rng, crashed=False):
    """The log, and the index of its last launch's first line."""
    log, step, began = Log(40).start(), 0, 0
    if rng.random() < 0.5:
        log.steps(1, step := 10).save(10, 3).steps(11, 14).say("run failed: No step ended in 60 s", 60)
        began = len(log.lines)
        log.start(after=50, resume=10)
    log.steps(step + 1, 20, lambda _: rng.uniform(1.9, 2.1)).save(20, 4)
    log.steps(21, rng.choice([30, 40]) if crashed else 40, lambda _: rng.uniform(1.9, 2.1))
    return log.raw(rng.choice(CRASHES)) if crashed else log, began


def outcome(sources, **options):
    (run,) = report(sources, **options).to_json()["runs"]
    kind = (run["first_error"] or {}).get("kind")
    return [kind, *(run[key] for key in ("result", "steps", "step_s", "tflops_per_gpu", "goodput", "restarts"))]


def dressed(lines, rng):
    parts = rng.sample(PARTS, rng.randint(1, 3))
    return Log().raw(*("".join(part(rng, at) for part in parts) + line for at, line in enumerate(lines)))


@pytest.mark.parametrize("seed", range(100))
def test_a_prefix_on_every_line_changes_nothing(tmp_path, seed):
    rng = random.Random(seed)
    log, _ = job(rng, crashed := seed % 2)
    plain = outcome(log.write(tmp_path))
    assert (plain[1] == "PASSED") != crashed
    assert outcome(dressed(log.lines, rng).write(tmp_path)) == plain


@pytest.mark.parametrize("seed", range(60))
def test_the_order_of_the_pods_changes_nothing(tmp_path, seed):
    rng = random.Random(seed)
    log, _ = job(rng, seed % 2)
    plain, pods = outcome(log.write(tmp_path)), [Log() for _ in range(3)]
    for line in log.lines:
        pods[2 if "lm loss" in line else rng.randrange(3) if line in CRASHES else 0].raw(line)
    rng.shuffle(pods)
    (folder := tmp_path / "pods").mkdir()
    files = [pod.write(folder, f"{index}.log") for index, pod in enumerate(pods)]
    assert outcome(files) == outcome(folder) == plain
    assert outcome(Log().raw(*(line for pod in pods for line in pod.lines)).write(tmp_path))[1:5] == plain[1:5]


@pytest.mark.parametrize("seed", range(60))
def test_a_log_cut_before_its_last_step_never_passes(tmp_path, seed):
    rng = random.Random(seed)
    text = "\n".join(job(rng)[0].lines)
    end = text.rindex("lm loss")
    (path := tmp_path / "cut.log").write_text(text[: rng.randrange(end - 400 if seed % 2 else 0, end)])
    try:
        assert report(path).result != "PASSED"
    except ConfigError as refusal:
        assert "no line of a Megatron" in str(refusal)


@pytest.mark.parametrize("seed", range(120))
def test_a_fatal_line_in_the_last_launch_never_passes(tmp_path, seed):
    rng = random.Random(seed)
    log, began = job(rng)
    log.lines.insert(
        rng.choice([began + 1, rng.randint(began + 1, len(log.lines)), len(log.lines)]), CRASHES[seed % 12]
    )
    assert report((dressed(log.lines, rng) if rng.random() < 0.5 else log).write(tmp_path)).result != "PASSED"
