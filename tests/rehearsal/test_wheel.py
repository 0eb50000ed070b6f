"""Fetching Transformer Engine's Python layer, from a folder that stands for the user's index."""

import zipfile

import pytest

from perf_recipes.errors import ConfigError
from perf_recipes.rehearsal import wheel


@pytest.fixture
def index(tmp_path, monkeypatch):
    folder = tmp_path / "index"
    folder.mkdir()
    for name, value in {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": folder, "PERF_RECIPES_CACHE": tmp_path / "cache"}.items():
        monkeypatch.setenv(name, str(value))
    return folder


def test_it_says_when_it_fetches_and_then_works_offline(index, capsys):
    path, info = index / "transformer_engine-9.1.0-py3-none-any.whl", "transformer_engine-9.1.0.dist-info"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("transformer_engine/pytorch/__init__.py", "ours = True")
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: transformer_engine\nVersion: 9.1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    folder = wheel.fetch("9.1")
    assert (folder / "transformer_engine/pytorch/__init__.py").read_text() == "ours = True"
    assert f"into {folder}" in capsys.readouterr().err
    path.unlink()
    assert wheel.fetch("9.1.0") == folder
    assert capsys.readouterr().err == ""


def test_a_failed_fetch_names_a_way_round_and_leaves_nothing(index):
    with pytest.raises(ConfigError, match=r"could not download transformer-engine==9\.2\.0.*unzip it into"):
        wheel.fetch("9.2")
    assert list(wheel.cache_folder("9.2").parent.iterdir()) == []


@pytest.mark.parametrize("version", ["latest", "../2.16", "2", "2.16 --pre"])
def test_only_a_version_is_taken(version):
    with pytest.raises(ConfigError, match="is not a version"):
        wheel.fetch(version)
