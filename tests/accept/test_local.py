"""`accept run local`, with real processes as nodes."""

import dataclasses
import json
import subprocess
import tarfile

import pytest
from support.commands import perf_recipes

from perf_recipes import accept
from perf_recipes.cli import main

BROKEN = """
import os, sys
if os.environ.get("PERF_RECIPES_NODE") == "local2" and "gpu" in sys.orig_argv and os.path.exists({flag!r}):
    os.abort()
"""


def test_a_failure_is_rerun_after_its_repair_and_a_soak_is_added(tmp_path, capsys):
    (flag := tmp_path / "broken").touch()
    (tmp_path / "sitecustomize.py").write_text(BROKEN.format(flag=str(flag)))
    plan, out = accept.make_plan(accept.find_cluster("local", nodes=2)), tmp_path / "out"
    plan = dataclasses.replace(plan, workloads=plan.workloads[:1], load="1s")
    accept.save_plan(plan, tmp_path / "plan.yaml")
    command = ["accept", "run", "local", "--out", str(out), "--json"]

    def report(*more, status):
        assert main([*command, *more]) == status, capsys.readouterr()
        return json.loads(capsys.readouterr().out)

    def jobs():
        return {path.parent.name: path.read_text() for path in out.glob("jobs/*/outcome.json")}

    assert report(str(tmp_path / "plan.yaml"), "--env", f"PYTHONPATH={tmp_path}", status=1)["failed_nodes"] == [
        "local2"
    ]
    flag.unlink()
    before = jobs()
    assert report(status=1)["failed_nodes"] == ["local2"] and jobs() == before
    passed = report("--rerun", "--soak", "3s", status=0)
    assert [one["failed_nodes"] for one in passed["reruns"]] == [["local2"]]
    assert sum(jobs().get(name) == text for name, text in before.items()) == len(before) - 3
    assert [job["benchmark"] for job in passed["jobs"]][-3:] == ["Soak", *["Health after the soak"] * 2]
    page = (out / "report.html").read_text()
    assert (
        "says nothing about GPUs" in page
        and "result was FAILED for local2" in page
        and passed["evidence_sha256"] in page
    )

    with tarfile.open(out / "evidence.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    checked = subprocess.run(
        ["sha256sum", "-c", "SHA256SUMS"], cwd=tmp_path / "evidence", capture_output=True, text=True
    )
    assert checked.returncode == 0 and "earlier/cpu-load" in checked.stdout and "run/metrics.jsonl" in checked.stdout
    assert passed["evidence_sha256"] in subprocess.check_output(
        ["sha256sum", tmp_path / "evidence/SHA256SUMS"], text=True
    )

    for more, said in ((["--nodes", "3"], "--nodes is 3"), (["--soak", "1h"], "already has a soak test of 3s")):
        assert main([*command, *more]) == 2 and said in capsys.readouterr().err
    assert main(["accept", "report", str(tmp_path)]) == 2 and "contains no acceptance test" in capsys.readouterr().err


@pytest.mark.sweep
def test_the_readmes_command_passes(tmp_path):
    done = perf_recipes("accept", "run", "local", "--out", "runs/accept", cwd=tmp_path)
    assert done.returncode == 0 and (tmp_path / "runs/accept/report.html").exists(), done.stderr
