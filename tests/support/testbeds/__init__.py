"""Real Slurm and Kubernetes control planes on this machine, for the tests. `make testbeds` installs what they need.

Import the fixtures `slurm` and `kubernetes` from here. Where a bed cannot start they skip with the reason, or fail if
REQUIRE_TESTBEDS is set.
"""

import os

import pytest

from support.testbeds import kubernetes_bed, slurm_bed


def started_or_skipped(bed):
    if reason := bed.unavailable():
        (pytest.fail if os.environ.get("REQUIRE_TESTBEDS") else pytest.skip)(reason)
    return bed.started()


@pytest.fixture(scope="module")
def slurm():
    with started_or_skipped(slurm_bed) as bed:
        yield bed


@pytest.fixture(scope="module")
def kubernetes():
    with started_or_skipped(kubernetes_bed) as bed:
        yield bed
