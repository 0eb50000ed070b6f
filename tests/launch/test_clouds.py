import json

import pytest
from support.launches import by_kind, command, pod_template, script_and_variables, written

from perf_recipes.cli import main

H100, RACKS = "-mr llama3_8b -g h100 -ng 16", "-mr llama3_8b -g gb200 -ng 144"
EFA, MELLANOX = "vpc.amazonaws.com/efa", "nvidia.com/mlnxnics"
# cloud, GPU: a variable, a device and an annotation that NVIDIA's or the cloud's own manifests have.
PUBLISHED = {
    ("aws", "h100"): ("NCCL_NET_PLUGIN=/opt/amazon/ofi-nccl/lib/libnccl-net.so", {EFA: "32"}, None),
    ("aws", "gb200"): ("FI_PROVIDER=efa", {EFA: "4"}, None),
    ("aws", "gb300"): ("NCCL_NET_PLUGIN=none", {}, None),
    ("gcp", "gb200"): ("NCCL_NET=gIB", {"networking.gke.io.networks/rdma-3": "1"}, "networking.gke.io/interfaces"),
    ("gcp", "h100"): ("NCCL_NET=FasTrak", {}, "devices.gke.io/container.tcpxo-daemon"),
    ("azure", "b200"): ("NCCL_IB_PCI_RELAXED_ORDERING=1", {MELLANOX: "8"}, None),
    ("oci", "gb300"): ("NCCL_IB_GID_INDEX=3", {MELLANOX: "4"}, "k8s.v1.cni.cncf.io/networks"),
    ("infiniband", "h100"): ("NCCL_IB_PCI_RELAXED_ORDERING=1", {"rdma/ib": "1"}, None),
}


def fabric(capsys, line):
    assert main(["fabric", "manifest", *line.split()]) == 0
    return capsys.readouterr()


@pytest.mark.parametrize(("cloud", "gpu"), PUBLISHED)
def test_a_cloud_reaches_every_launcher_and_fabric_job(capsys, cloud, gpu):
    variable, devices, annotation = PUBLISHED[cloud, gpu]
    (name, value), line = variable.split("="), f"-mr llama3_8b -g {gpu} -ng 160 --cloud {cloud}"
    job, run = by_kind(written(f"trainjob {line}")), by_kind(written(f"workloadrun {line}"))
    sweep = by_kind(fabric(capsys, f"-g {gpu} --nodes 20 --cloud {cloud}").out)["MPIJob"]["spec"]["mpiReplicaSpecs"]
    assert variable in sweep["Launcher"]["template"]["spec"]["containers"][0]["command"]
    assert script_and_variables(job)[1][name] == script_and_variables(run)[1][name] == value
    for script in (written(f"slurm {line}"), fabric(capsys, f"slurm -g {gpu} --nodes 20 --cloud {cloud}").out):
        assert f"export {variable}\n" in script
    pods = pod_template(job), sweep["Worker"]["template"]
    for holder in (run["WorkloadRun"]["spec"], *(pod["spec"]["containers"][0] for pod in pods)):
        assert all(devices.items() <= holder["resources"][side].items() for side in ("limits", "requests"))
    for pod in pods:
        assert pod["spec"]["containers"][0]["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
        assert annotation is None or annotation in pod["metadata"]["annotations"]
    assert annotation is None or annotation in json.dumps(run["WorkloadRun"]["spec"]["overrides"])
    assert "no RDMA" not in command(f"trainjob {line}")[2]


def test_jobs_on_one_node_are_let_onto_gkes_arm_nodes(capsys):
    for text in (fabric(capsys, "imex --cloud gcp").out, written("trainjob -mr llama3_8b -g gb200 -ng 4 --cloud gcp")):
        assert ("kubernetes.io/arch" in text, "rdma" in text) == (True, False)


def test_the_sites_own_values_win():
    job = by_kind(written(f"trainjob {H100} --cloud aws --limit {EFA}=16 -E FI_PROVIDER=tcp"))
    assert pod_template(job)["spec"]["containers"][0]["resources"]["requests"][EFA] == "16"
    assert script_and_variables(job)[1]["FI_PROVIDER"] == "tcp"
    assert "rdma/ib" not in written(f"trainjob {H100} --cloud infiniband --limit rdma/hca=1")
    assert "sriov-net,network-operator/sriov-net" in written(f"trainjob {RACKS} --cloud oci --limit {MELLANOX}=2")
    assert "NCCL_NET_PLUGIN" not in written(f"trainjob {H100} --cloud aws -i nvcr.io/nvidia/nemo:26.04")
    assert EFA not in written("trainjob -mr llama3_8b -g h100 -ng 8 --cloud aws")


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        (H100, True),
        (RACKS, True),
        (f"{RACKS} --cloud oci", True),
        (f"{H100} --limit rdma/ib=0", True),
        ("-mr llama3_8b -g gb200 -ng 72 --rack-nodes 9", True),
        ("-mr llama3_8b -g gb200 -ng 72", False),
        (f"{H100} --limit rdma/ib=1", False),
    ],
)
def test_a_job_that_leaves_nvlink_with_no_card_is_warned(line, warns):
    assert ["no RDMA" in command(f"{launcher} {line}")[2] for launcher in ("trainjob", "workloadrun")] == [warns] * 2


def test_what_a_cloud_cannot_supply_is_said(capsys):
    assert "no RDMA" in fabric(capsys, "-g h100 --nodes 4").err
    assert "no EFA plugin" in fabric(capsys, "slurm -g h100 --nodes 4 --cloud aws").err
    assert fabric(capsys, "-g gb200").err == ""
    assert "NCCL_TOPO_FILE" in command(f"slurm {H100} --cloud azure")[2]
    assert "InfiniBand or RoCE" in command("slurm qwen3_30b_a3b_pretrain_16gpu_h100_bf16 --cloud aws")[2]


def test_a_runtime_class_is_the_sites_and_a_cloud_needs_none(capsys, tmp_path):
    (tmp_path / "site.yaml").write_text("runtime_class: mine")
    for launcher in ("trainjob", "workloadrun"):
        assert "runtimeClassName: mine" in written(f"{launcher} {H100} --site {tmp_path}/site.yaml")
    assert "runtimeClassName: mine" in fabric(capsys, f"--site {tmp_path}/site.yaml").out
    assert "runtimeClassName: nvidia" in fabric(capsys, f"--site {tmp_path}/site.yaml --runtime-class nvidia").out
    assert "runtimeClassName" not in fabric(capsys, "--cloud aws").out


@pytest.mark.parametrize("launcher", ["slurm", "trainjob"])
def test_a_sourced_file_sets_variables_under_the_sites_own(recorder, launcher):
    (file := recorder.folder / "site.sh").write_text("false\nexport A=$NEVER_SET/a B=sourced\n")
    text = recorder.launch(launcher, f"{H100} --source {file} -E B=typed")
    assert (recorder.variables["A"], recorder.variables["B"]) == ("/a", "typed")
    file.unlink()
    done = recorder.run(text if launcher == "slurm" else script_and_variables(by_kind(text))[0])
    assert (done.returncode, "cannot be sourced" in done.stderr) == (2, True)
