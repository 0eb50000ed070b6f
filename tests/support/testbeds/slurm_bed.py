"""Slurm with four nodes of four make-believe GPUs, in a network namespace that has nothing but loopback."""

import contextlib
import os
import re
import secrets
import shutil
import socket
import subprocess

from support.testbeds.processes import Bed, wait_for

NODES = ("n1", "n2", "n3", "n4")
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
# A requeued job is held until its old credential has expired, which by default takes two minutes.
_CONFIG = """
ClusterName=bed
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge/socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
SlurmdTimeout=30
GresTypes=gpu
NodeName=DEFAULT CPUs=8 RealMemory=4000 Gres=gpu:4
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=26821
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=26822
NodeName=n3 NodeHostname={host} NodeAddr=127.0.0.1 Port=26823
NodeName=n4 NodeHostname={host} NodeAddr=127.0.0.1 Port=26824
PartitionName=batch Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def unavailable():
    if absent := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        return f"the Slurm test bed needs {', '.join(absent)}: run `make testbeds` as root"
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "the Slurm test bed needs root, and leave to make a network namespace"
    return None


class Slurm(Bed):
    def job(self, number):
        """The fields of `scontrol show job`, as far as their first space."""
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", number).stdout))

    def finished(self, number, seconds=300):
        ended = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
        wait_for(lambda: self.job(number)["JobState"] in ended, lambda: f"{self.job(number)}{self.logs()}", seconds)
        return self.job(number)

    def drain(self):
        self.run("scancel", "--partition=batch")
        wait_for(lambda: not self.run("squeue", "--noheader").stdout, "the jobs to end")


@contextlib.contextmanager
def started():
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_"))}
    with Slurm(inherited | {"PATH": _PATH, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}) as bed:
        folder = bed.folder
        folder.chmod(0o755)
        for name in ("state", "munge", *(f"spool/{node}" for node in NODES)):
            (folder / name).mkdir(parents=True)
        for index in range(4):
            (folder / f"gpu{index}").touch()
        (folder / "munge" / "key").touch(0o600)
        (folder / "munge" / "key").write_bytes(secrets.token_bytes(1024))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, host=socket.gethostname().partition(".")[0]))
        bed.env["SLURM_CONF"] = str(folder / "slurm.conf")

        # Without a second address, getaddrinfo finds no configured interface and fails.
        network = 'ip link set lo up && ip addr add 127.0.0.2/8 dev lo && exec munged --foreground "$@"'
        files = [f"--{name}={folder}/munge/{name.removesuffix('-file')}" for name in ("key-file", "socket", "pid-file")]
        files.append(f"--seed-file={folder}/munge/entropy")
        munged = bed.serve("munged", "unshare", "--net", "sh", "-c", network, "sh", *files)
        wait_for((folder / "munge" / "socket").exists, bed.logs)
        bed.prefix = ["nsenter", "--net", f"--target={munged.pid}"]
        bed.serve("slurmctld", "slurmctld", "-D")
        bed.daemons = {node: bed.serve(node, "slurmd", "-D", "-N", node) for node in NODES}
        wait_for(lambda: bed.run("sinfo", "--noheader", "--format=%D %t").stdout == "4 idle\n", bed.logs)
        bed.callback(bed.drain)
        yield bed
