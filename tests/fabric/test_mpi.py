"""The MPIJob's own mpirun line, with real Open MPI and UCX, between two network namespaces that stand for its pods."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest
import yaml
from support.testbeds.processes import wait_for

from perf_recipes.fabric import Sweep, mpijob_manifest
from perf_recipes.launch import Site

# What the image's build of Open MPI has from contrib/platform/mellanox/optimized.conf: UCX, or nothing.
AS_IN_THE_IMAGE = {"btl": "self", "pml": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}
PROGRAM = """
import ctypes as c, os, socket
mpi, rank = c.CDLL("libmpi.so.40", c.RTLD_GLOBAL), c.c_int()
world, whole = (c.byref(c.c_char.in_dll(mpi, f"ompi_mpi_{name}")) for name in ("comm_world", "int"))
mpi.MPI_Init(None, None)
mpi.MPI_Comm_rank(world, c.byref(rank))
assert mpi.MPI_Allgather(c.byref(rank), 1, whole, ranks := (c.c_int * 4)(), 1, whole, world) == 0
os.write(1, f"gathered {ranks[:]} on {socket.gethostname()} with {os.environ.get('SOURCED')}\\n".encode())
mpi.MPI_Finalize()
"""


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    """A function that runs a launcher's command in the first of them."""
    if not shutil.which("mpirun") or os.geteuid() or subprocess.run(["unshare", "--net", "true"]).returncode:
        (pytest.fail if os.environ.get("REQUIRE_TESTBEDS") else pytest.skip)("needs root and `make testbeds`")
    folder, path = tmp_path_factory.mktemp("mpi"), f"{os.environ['PATH']}:/usr/sbin:/sbin"
    with contextlib.ExitStack() as stack:
        pids = []
        for index in (1, 2):
            start = f"hostname pod{index} && mount -t tmpfs none /dev/shm && touch {folder}/up{index} && exec sleep 900"
            pod = subprocess.Popen(["unshare", "--net", "--uts", "--ipc", "--mount", "sh", "-c", start])
            stack.callback(pod.wait)
            stack.callback(pod.kill)
            wait_for((folder / f"up{index}").exists, "a namespace", 20)
            pids.append(pod.pid)

        def inside(index, *command, env=None):
            words = ["nsenter", "--net", "--uts", "--ipc", "--mount", f"--target={pids[index]}", *command]
            return subprocess.run(words, env={"PATH": path, **(env or {})}, capture_output=True, text=True, timeout=120)

        inside(0, *f"ip link add eth0 type veth peer name eth0 netns {pids[1]}".split()).check_returncode()
        for index in (0, 1):
            up = f"ip addr add 192.0.2.{index + 1}/24 dev eth0 && ip link set eth0 up && ip link set lo up"
            inside(index, "sh", "-c", f"{up} && mount -t sysfs none /sys").check_returncode()
        state = ("cat", "/sys/class/net/eth0/operstate")
        wait_for(lambda: all(inside(index, *state).stdout == "up\n" for index in (0, 1)), "the link")
        # Like ssh, it passes on no variable.
        agent = f"""#!/bin/bash
            case $1 in *.1) pod={pids[0]};; *) pod={pids[1]};; esac; shift
            exec nsenter --net --uts --ipc --mount --target=$pod env -i PATH="$PATH" sh -c "$*"\n"""
        for name, text in (("agent", agent), ("all_reduce_perf", f"#!{sys.executable}{PROGRAM}")):
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)
        (folder / "hosts").write_text("192.0.2.1 slots=2\n192.0.2.2 slots=2\n")
        (folder / "site.sh").write_text("export SOURCED=yes")
        settings = AS_IN_THE_IMAGE | {"plm_rsh_agent": folder / "agent", "orte_default_hostfile": folder / "hosts"}
        env = {f"OMPI_MCA_{name}": str(value) for name, value in settings.items()} | {"LD_LIBRARY_PATH": "/usr/lib"}
        yield folder, lambda command: inside(0, *command, env=env)


def launcher_command(folder, site):
    *_, job = yaml.safe_load_all(mpijob_manifest(Sweep(nodes=2, gpus_per_node=2, tests_dir=str(folder)), site))
    return job["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]["spec"]["containers"][0]["command"]


@pytest.mark.parametrize("sourced", [None, "yes"])
def test_the_ranks_of_two_nodes_meet(pods, sourced):
    folder, run = pods
    done = run(launcher_command(folder, Site(source=sourced and f"{folder}/site.sh")))
    assert done.returncode == 0, done.stdout + done.stderr
    assert [done.stdout.count(f"gathered [0, 1, 2, 3] on pod{index} with {sourced}") for index in (1, 2)] == [2, 2]


def test_they_do_not_without_a_transport_between_nodes(pods):
    folder, run = pods
    done = run([word.replace("UCX_TLS=tcp", "UCX_TLS=self,sm") for word in launcher_command(folder, Site())])
    assert done.returncode != 0
    assert "unreachable" in done.stdout + done.stderr
