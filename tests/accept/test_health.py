"""Real output of nvidia-smi, ibstat, the kernel and Slurm, held to what its notes say a reader should find."""

import json
import sys
from pathlib import Path

import pytest
from support.commands import ROOT

from perf_recipes import accept
from perf_recipes.accept.cluster import read_sinfo, read_topology
from perf_recipes.accept.health import CHECKS, Expected, checks_for, read_health
from perf_recipes.launch import Site

SAMPLES = ROOT / ".." / "shared" / "contracts" / "acceptance" / "samples"
OF_SMI = {"gpus", "driver", "ecc", "row_remaps", "throttling", "fabric_state"}


def sample(name):
    if not SAMPLES.is_dir():
        pytest.skip("the samples are not here")
    return (SAMPLES / name).read_text()


def health(gpu, ports=0, rate=0, uptime=0, **tools):
    outputs = {name: text if isinstance(text, tuple) else (0, text) for name, text in tools.items()}
    return read_health(outputs, uptime, Expected(gpu, ports, rate))


@pytest.mark.parametrize("gpu", ["h100", "b200", "gb200", "gb300"])
def test_healthy_nodes_have_no_fault_and_only_racks_have_a_domain(gpu):
    found = health(gpu, smi=sample(f"smi-{gpu}.xml"))
    assert (found.faults, OF_SMI & found.unchecked.keys(), found.notes) == ({}, set(), [])
    assert (found.domain and found.domain.rpartition(".")[2]) == {"gb200": "2", "gb300": "32766"}.get(gpu)


def test_one_a100_is_too_few_and_its_missing_fabric_state_is_no_fault():
    found = health("a100", smi=sample("smi-a100.xml"))
    assert (found.faults, found.driver[:3]) == ({"gpus": "the node has 1 GPUs, not 8"}, "570")
    assert "fabric_state" not in checks_for("a100", 8, [], kubernetes=False)


def test_another_model_is_a_fault():
    assert "is NVIDIA GB200, not gb300" in health("gb300", smi=sample("smi-gb200.xml")).faults["gpus"]


def test_a_lost_gpu_ecc_errors_and_a_failed_remap():
    found = health("gb200", smi=sample("smi-gb200-lost-simulated.xml"))
    assert "'GPU is lost'" in found.faults["gpus"] and "2 GPUs, not 4" in found.faults["gpus"]
    assert found.faults["ecc"] == "GPU 0000:0A:00.0 has 5 volatile uncorrectable DRAM errors"
    assert found.notes == ["GPU 0000:0A:00.0 has 8 aggregate uncorrectable DRAM errors"]
    assert found.faults["row_remaps"] == "GPU 0000:0A:00.0 has a failed row remap"


def test_the_power_brake_in_the_text_form():
    found = health("h100", smi=sample("smi-h100-power-brake.txt"))
    assert (list(found.faults), found.driver, OF_SMI & found.unchecked.keys()) == (["throttling"], "535.161.08", set())
    assert "hardware and power brake slowdown; and 6 more" in found.faults["throttling"]


@pytest.mark.parametrize(
    ("old", "new", "check"),
    [
        ("<state>Completed", "<state>In Progress", "fabric_state"),
        ("<bandwidth>Full", "<bandwidth>Degraded", "fabric_state"),
        ("<cliqueId>32766", "<cliqueId>7", "fabric_state"),
        ("<remapped_row_pending>No", "<remapped_row_pending>Yes", "row_remaps"),
        ("<sram_uncorrectable_parity>0", "<sram_uncorrectable_parity>1", "ecc"),
        ("<sram_correctable>0", "<sram_correctable>10001", "ecc"),
        ("<gpu_recovery_action>None", "<gpu_recovery_action>Reset", "gpus"),
        ("sw_thermal_slowdown>Not Active", "sw_thermal_slowdown>Active", "throttling"),
    ],
)
def test_one_changed_field_of_one_gpu_is_found(old, new, check):
    assert old in (text := sample("smi-gb300.xml"))
    assert list(health("gb300", smi=text.replace(old, new, 1)).faults) == [check]


def test_nvlink_links():
    whole = sample("nvlink-a100.txt")
    assert "nvlink" not in (found := health("a100", nvlink=whole)).faults | found.unchecked
    assert health("a100", nvlink=sample("nvlink-a100-inactive.txt")).faults == {
        "nvlink": "GPU 6 has 0 of 12 NVLink links active"
    }
    assert "11 of 12" in health("a100", nvlink=whole.replace("3: 25 GB/s", "3: <inactive>", 1)).faults["nvlink"]
    assert "at 12.5 GB/s" in health("a100", nvlink=whole.replace("3: 25", "3: 12.5", 1)).faults["nvlink"]


def test_ports_count_at_their_rate_and_planes_do_not():
    assert health("gb300", 4, 800, ibstat=sample("ibstat-gb300.txt")).faults == {}
    assert "6 of 7 ports" in health("gb300", 7, 200, ibstat=sample("ibstat-gb300.txt")).faults["network_ports"]
    said = health("h100", 8, 400, ibstat=sample("ibstat-h100-two-down.txt")).faults["network_ports"]
    assert said == "6 of 8 ports are active at 400 Gb/s (mlx5_11, mlx5_5 down)"


def test_fatal_xids_count_while_they_are_recent():
    said = health("h100", uptime=6_781_800, dmesg=sample("kernel-xid79-sxid.log")).faults["xids"]
    assert "(PCI:0000:91:00): 79" in said and "SXid (PCI:0000:06:00.0): 20034, Fatal" in said and "3 more" in said
    assert "3 more" in health("gb200", uptime=171_200, dmesg=sample("kernel-xid-nvlink5.log")).faults["xids"]
    old = health("gb200", uptime=300_000, dmesg=sample("kernel-xid-nvlink5.log"))
    assert (old.faults, "5 fatal Xids" in old.notes[0]) == ({}, True)
    assert health("h100", dmesg="[1.0] NVRM: Xid (PCI:0000:91:00): 43, pid=7, Ch 00000008").faults == {}


def test_blocks_hold_only_the_nodes_that_slurm_has():
    blocks = read_topology(sample("scontrol-topology-nvl72.txt"))
    real = [name for names in blocks.values() for name in names if not name.startswith("fake")]
    nodes = read_sinfo("".join(f"{name}|batch*|idle|gpu:gb200:4(S:0-1)|(null)\n" for name in real), None, blocks)
    assert [len(names) for names in blocks.values()] == [18, 18, 18]
    assert [sum(node.clique == block for node in nodes) for block in blocks] == [18, 17, 17]
    assert {(node.gpu, node.gpus) for node in nodes} == {("gb200", 4)}


@pytest.mark.parametrize("output", [(None, ""), (0, ""), (0, "\x00garbage <gpu>"), (0, "<nvidia_smi_log><gpu id=")])
def test_a_missing_or_unreadable_tool_is_never_a_pass(output):
    found = health(
        "gb300", 4, 800, smi=output, nvlink=output, ibstat=output, dmesg=(output[0] and 1, ""), imex=(None, "")
    )
    assert (found.faults, list(found.unchecked)) == ({}, list(CHECKS))


def test_a_driver_that_does_not_answer_is_a_fault_and_a_closed_kernel_log_is_not():
    found = health("h100", smi=(9, "NVIDIA-SMI has failed"), dmesg=(1, "Operation not permitted"))
    assert (list(found.faults), "not permitted" in found.unchecked["xids"]) == (["gpus"], True)


def test_a_real_health_job_reports_what_was_not_checked(tmp_path):
    """Only nvidia-smi is on the path, and it prints a sample. There is no GPU, so the next stage fails."""
    (tmp_path / "smi.xml").write_text(sample("smi-h100.xml"))
    (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\n[ "$1" = -q ] && exec /bin/cat {tmp_path}/smi.xml\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    site = Site(env={"PATH": f"{tmp_path}:{Path(sys.executable).parent}", "CUDA_VISIBLE_DEVICES": ""})
    report = accept.run("local", accept.make_plan(accept.find_cluster("local", gpu="h100")), tmp_path / "out", site)
    rows = {row["name"]: row for row in report["criteria"]}
    assert (rows["ECC errors"]["result"], rows["NVLink links"]["result"]) == ("PASSED", "INCOMPLETE")
    assert rows["NVLink links"]["source"].startswith("not checked") and rows["NVLink links"]["value"] is None
    assert report["software"]["Driver"].startswith("580") and "sees 0 GPUs" in json.dumps(report["reasons"])
    assert (report["result"], report["failed_nodes"]) == ("FAILED", ["local1"])
    assert "PASSED" not in {row["result"] for row in report["criteria"] if row["stage"] != "health"}
