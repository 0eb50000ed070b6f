"""Model-labelled cases rebuilt from public reports, through the command."""

import json
from pathlib import Path

import pytest

from perf_recipes.cli import main

FILE = Path(__file__).parents[2] / ".." / "shared" / "cases" / "misconfigurations.json"
CASES = json.loads(FILE.read_text())["cases"] if FILE.exists() else []


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case, monkeypatch, capsys):
    for name, value in case["env"].items():
        monkeypatch.setenv(name, value)
    status = main(["check", case["recipe"], "-ng", str(case["num_gpus"]), *case["flags"], *case["overrides"], "--json"])
    answer = json.loads(capsys.readouterr().out)
    assert (status, answer["ok"]) == ((2, False) if case["expect"] == "refuse" else (0, True))
    said = " ".join(problem["message"] for problem in answer["errors" if status else "warnings"])
    assert [name for name in case["must_name"] if name.rpartition(".")[2] not in said] == []
    assert {key: answer["config"][key] for key in case.get("resolved", {})} == case.get("resolved", {})
