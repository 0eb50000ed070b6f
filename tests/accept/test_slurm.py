"""Real jobs on a real Slurm of four CPU nodes. Each test has a bed of its own, since some break it."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import psutil
import pytest
from support.testbeds import slurm_bed, started_or_skipped
from support.testbeds.processes import wait_for

ACCEPT = (sys.executable, "-m", "perf_recipes.cli", "accept")
# One element of each product is off by one, as a bad arithmetic unit would leave it.
WRONG_MATMULS = """
import os, sys
if os.environ.get("SLURMD_NODENAME") == "n3" and "gpu" in sys.orig_argv:
    import torch
    def matmul(*operands, right=torch.matmul, **options):
        product = right(*operands, **options)
        product[3, 5] += 1
        return product
    torch.matmul = matmul
"""
pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def bed():
    with started_or_skipped(slurm_bed) as bed:
        yield bed


@contextlib.contextmanager
def accepting(bed, folder, *words):
    command = [*bed.prefix, *ACCEPT, "run", "slurm", *words, "--out", "out 100%"]
    with (
        (folder / "said").open("a") as said,
        subprocess.Popen(command, env=bed.env, cwd=folder, stdout=said, stderr=said) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def answer(bed, folder, step):
    return json.loads(bed.run(*ACCEPT, step, "out 100%", "--json", cwd=folder).stdout)


def until_submitted(folder, pattern, count=1):
    found = lambda: len(list(folder.glob(f"out*/jobs/{pattern}/sbatch.txt"))) >= count  # noqa: E731
    wait_for(found, (folder / "said").read_text, 600)


@contextlib.contextmanager
def slowed(bed, node):
    """Its jobs are stopped for four fifths of the time."""
    over = threading.Event()

    def its_processes():
        for process in psutil.process_iter(["cmdline"]):
            with contextlib.suppress(psutil.Error):
                if any(word.startswith("perf_recipes.") for word in process.info["cmdline"] or ()):
                    env = process.environ()
                    if (env.get("SLURMD_NODENAME"), env.get("SLURM_CONF")) == (node, bed.env["SLURM_CONF"]):
                        yield process

    def throttle():
        while not over.wait(0.01):
            found = list(its_processes())
            for number, seconds in [(signal.SIGSTOP, 0.04), (signal.SIGCONT, 0.01)] * 10:
                for process in found:
                    with contextlib.suppress(psutil.Error):
                        process.send_signal(number)
                time.sleep(seconds)

    (thread := threading.Thread(target=throttle)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def with_faults(bed, folder, *, slow=False, wrong=False, dies_in=None):
    (folder / "sitecustomize.py").write_text(WRONG_MATMULS * wrong)
    with (
        slowed(bed, "n2") if slow else contextlib.nullcontext(),
        accepting(bed, folder, "-g", "cpu", "--env", f"PYTHONPATH={folder}") as process,
    ):
        if dies_in:
            until_submitted(folder, dies_in)
            for one in [*psutil.Process(bed.daemons["n4"].pid).children(recursive=True), bed.daemons["n4"]]:
                one.kill()
        assert process.wait() == 1, (folder / "said").read_text()
    return answer(bed, folder, "report")


@pytest.mark.sweep
def test_a_sound_bed_passes_though_it_is_killed_and_cancelled_and_no_job_runs_twice(bed, tmp_path):
    with accepting(bed, tmp_path, "-g", "cpu"):
        until_submitted(tmp_path, "cpu-load-*", 2)
    assert answer(bed, tmp_path, "status")["in_flight"][0]["benchmark"] == "CPU load"
    assert answer(bed, tmp_path, "report")["result"] == "INCOMPLETE"
    for record in tmp_path.glob("out*/jobs/*/sbatch.txt"):  # as if it had been killed before sbatch answered
        record.unlink()
    with accepting(bed, tmp_path, "-g", "cpu") as process:
        until_submitted(tmp_path, "network-cluster-*")
        assert answer(bed, tmp_path, "cancel")["cancelled"] == 1 and process.wait(30) == 1
    with accepting(bed, tmp_path) as process:
        assert process.wait() == 0, (tmp_path / "said").read_text()
    report = answer(bed, tmp_path, "report")
    assert (report["result"], report["failed_nodes"], report["untested_nodes"]) == ("PASSED", [], [])
    for stage in ("health", "gpu", "fabric", "training"):
        assert {n for job in report["jobs"] if job["stage"] == stage for n in job["nodes"]} == {*slurm_bed.NODES}
    submitted = re.findall(r"_slurm_rpc_submit_batch_job: JobId=(\d+)", (bed.folder / "slurmctld.out").read_text())
    assert len(submitted) == len(report["jobs"]) + 1  # and the one that was cancelled
    assert set(Counter(log.parent for log in tmp_path.glob("out*/jobs/*/*.log")).values()) == {1}


@pytest.mark.sweep
def test_a_slow_node_a_wrong_one_and_one_that_dies_are_each_named(bed, tmp_path):
    reasons = with_faults(bed, tmp_path, slow=True, wrong=True, dies_in="network-pairs-*")["node_reasons"]
    assert "peers' median" in reasons["n2"] and "wrong results" in reasons["n3"] and "down" in reasons["n4"]
    assert answer(bed, tmp_path, "report")["failed_nodes"] == ["n3", "n2", "n4"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("fault", "node"), [({"slow": True}, "n2"), ({"wrong": True}, "n3"), ({"dies_in": "llama3-8b-cluster-*"}, "n4")]
)
def test_the_others_go_through_every_stage_without_the_bad_node(fault, node, bed, tmp_path):
    report = with_faults(bed, tmp_path, **fault)
    assert (report["failed_nodes"], report["untested_nodes"]) == ([node], [])
    assert (report["jobs"][-1]["result"], len(report["jobs"][-1]["nodes"])) == ("PASSED", 3)
