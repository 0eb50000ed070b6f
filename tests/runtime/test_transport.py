import ctypes
import shutil
import subprocess

import pytest
import torch
from support import training_logs

from perf_recipes.report import report
from perf_recipes.resolve import resolve
from perf_recipes.runtime import run_log, transport
from perf_recipes.runtime.ranks import Ranks

# NCCL's signatures and its line, from src/nccl.h.in and src/init.cc. No GPU has run the real one from here.
LIBRARY = r"""
#include <stdio.h>
#include <stdlib.h>
int ncclCommInitAll(void **comm, int count, const int *devices) {
    FILE *log = fopen(getenv("NCCL_DEBUG_FILE"), "w");
    fprintf(log, "node:1:1 [%d] NCCL INFO Using network %s %d\n", devices[0], getenv("NCCL_NET"), devices[0]);
    return fclose(log);
}
int ncclCommDestroy(void *comm) { return 0; }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_library_is_asked_under_the_ranks_own_variables(tmp_path, monkeypatch):
    library = tmp_path / "libnccl.so.2"
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library], input=LIBRARY, text=True, check=True)
    monkeypatch.setenv("NCCL_NET", "AWS Libfabric")
    assert transport.chosen_network(str(library), 3) == "AWS Libfabric 3"


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no NCCL")
def test_torchs_own_nccl_is_found_and_without_a_gpu_gives_no_answer(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hasattr(ctypes.CDLL(library := transport.loaded_library()), "ncclCommInitAll")
    assert transport.chosen_network(library, 0) == transport.UNKNOWN


@pytest.mark.device
def test_on_a_gpu_nccl_names_its_network(monkeypatch):
    monkeypatch.setenv("NCCL_NET", "Socket")
    assert transport.chosen_network(transport.loaded_library(), 0) == "Socket"


def sockets_in(source):
    return [one["text"] for one in report(source).to_json()["runs"][0]["findings"] if one["kind"] == "sockets"]


@pytest.mark.parametrize(
    ("line", "is_flagged"),
    [
        ("gpu-3:71:95 [0] NCCL INFO Using network Socket", True),
        ("7: gpu-3:71:95 [7] NCCL INFO Channel 00/0 : 7[7] -> 8[0] [send] via NET/Socket/0", True),
        ("gpu-3:71:95 [0] NCCL INFO Using network IB", False),
        ("gpu-3:71:95 [0] NCCL INFO NCCL_SOCKET_IFNAME set by environment to eth0", False),
    ],
)
def test_report_flags_sockets_in_nccls_own_lines(tmp_path, line, is_flagged):
    path = training_logs.healthy().write(tmp_path)
    path.write_text(f"{line}\n{path.read_text()}")
    assert bool(sockets_in(path)) == is_flagged


@pytest.mark.parametrize(("hosts", "count"), [(["a", "b"], 1), (["a", "a"], 0)])
def test_a_run_folder_records_the_network_and_report_names_the_node(tmp_path, hosts, count):
    cfg = resolve(["llama3_8b_pretrain_8gpu_h100_bf16", "-ng", "2"]).config
    with run_log.opened(cfg, Ranks(0, 2), tmp_path) as log:
        log.event(run_log.start_line(cfg))
        log.hosts(hosts)
        log.network({"IB": ["a"], "Socket": ["b"]})
    assert '"Socket": [' in (tmp_path / "environment.json").read_text()
    assert ["sockets on b," in text for text in sockets_in(tmp_path)] == [True] * count
