import os
import sys

import pytest
from support.commands import run

from perf_recipes.runtime.backends.nvidia import numa

GPU = "0009:01:00.0"
BIND = """
import os, sys, threading, time
from pathlib import Path
from perf_recipes.runtime.backends.nvidia import numa
earlier = threading.Thread(target=time.sleep, args=(60,), daemon=True)
earlier.start()
print(numa.bind(sys.argv[1], Path(sys.argv[2])))
print(sorted(os.sched_getaffinity(0)), sorted(os.sched_getaffinity(earlier.native_id)))
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="NUMA nodes are read from sysfs")


def bound(sysfs, node, cpus):
    for path, text in {f"bus/pci/devices/{GPU}/numa_node": node, "devices/system/node/node0/cpulist": cpus}.items():
        (sysfs / path).parent.mkdir(parents=True)
        (sysfs / path).write_text(f"{text}\n")
    return run(sys.executable, "-c", BIND, GPU, sysfs).stdout.splitlines()


@linux
def test_every_thread_moves_to_the_allowed_cores_of_the_gpus_node(tmp_path):
    core = max(os.sched_getaffinity(0))
    said, cores = bound(tmp_path, 0, f"{core},9000-9003")
    assert said.startswith("bound to NUMA node 0: 1 cores")
    assert cores == f"[{core}] [{core}]"


@linux
@pytest.mark.parametrize(("node", "cpus"), [(-1, "0"), (0, "9000-9003")], ids=["no node", "no allowed core"])
def test_otherwise_nothing_changes_and_it_says_so(tmp_path, node, cpus):
    said, cores = bound(tmp_path, node, cpus)
    assert said.startswith("no NUMA binding")
    assert cores.startswith(str(sorted(os.sched_getaffinity(0))))


def test_cpu_lists():
    assert numa.parse_cpu_list("0-3,8,10-11\n") == {0, 1, 2, 3, 8, 10, 11}
    assert numa.parse_cpu_list("\n") == set()
