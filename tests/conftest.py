import gc
import os
from pathlib import Path
from unittest import mock

import pytest

from perf_recipes.runtime.loading import collector_paused

# Forked ranks and commands under test import `support` too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
# Test files run side by side, and threads that spin for a busy core slow everything many times over.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="module", autouse=True)
def own_environment():
    """An exported variable changes what a recipe resolves to, and files share a process in no fixed order."""
    with mock.patch.dict(os.environ):
        yield


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, where there is no GPU")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries and the tests stay to the end, so no collection of garbage need walk them."""
    with collector_paused():
        result = yield
    gc.freeze()
    return result


def pytest_collection_modifyitems(config, items):
    from perf_recipes.runtime.machine import visible_gpus

    for item in items:
        sweep, case = item.get_closest_marker("sweep"), item.name.partition("[")[2]
        if sweep and "sweep" not in config.getoption("-m") and not case.startswith(tuple(sweep.kwargs.get("but", ()))):
            item.add_marker(pytest.mark.skip(reason="a long sweep: make test-sweeps"))
    if visible_gpus():
        return
    if config.getoption("--require-gpu"):
        raise pytest.UsageError("The device tests need a CUDA GPU, and none is visible.")
    for item in items:
        if item.get_closest_marker("device"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
