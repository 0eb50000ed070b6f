import pytest
from support.launches import Recorder


@pytest.fixture(autouse=True)
def _no_site_file(monkeypatch):
    monkeypatch.delenv("PERF_RECIPES_SITE", raising=False)


@pytest.fixture
def recorder(tmp_path):
    return Recorder(tmp_path)
