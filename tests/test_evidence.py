"""The shared inputs whose verdicts are known: each is a command line, and what its answer must and must not hold."""

import functools
import json

import pytest
from support.commands import ROOT

from perf_recipes.cli import main

FOLDER = ROOT.parent / "shared/cases/evidence"
CASES = json.loads((FOLDER / "cases.json").read_text())["cases"] if FOLDER.exists() else []


def at(document, key):
    return functools.reduce(lambda part, name: part[int(name) if name.isdigit() else name], key.split("."), document)


@pytest.mark.parametrize(
    "case", [c for c in CASES if c["topic"] in ("verdicts", "checks", "models")], ids=lambda case: case["id"]
)
def test_case(case, capsys, monkeypatch):
    monkeypatch.chdir(FOLDER)
    main([*case["command"], *["--json"] * (not case.get("text_only"))])
    out, err = capsys.readouterr()
    for key, value in case.get("expect", {}).items():
        assert at(json.loads(out), key) == (pytest.approx(value) if isinstance(value, float) else value)
    for key, value in case.get("expect_not", {}).items():
        assert at(json.loads(out), key) != value
    for words in case.get("expect_text", ()):
        assert words in (out + err).lower()
