"""What each cloud's network needs of a job. No job has run on any of them.

The values are those that NVIDIA's Cluster Readiness Engine, Megatron-Bridge and dgxc-benchmarking set, and those of
Google's GPUDirect examples. The EFA counts for A100, H200 and B200 are not in those sources, and are not checked.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from perf_recipes.config import GPUS
from perf_recipes.config.gpus import GpuName, is_rack
from perf_recipes.errors import ConfigError
from perf_recipes.launch.images import tag_of
from perf_recipes.launch.kubernetes.parts import GPU
from perf_recipes.launch.site import Site

CLOUDS = ("aws", "gcp", "azure", "oci", "infiniband")
_SPELLINGS = {"ib": "infiniband", "onprem": "infiniband", "on-prem": "infiniband", "on-premises": "infiniband"}
_EFA_CARDS = {"a100": 4, "h100": 32, "h200": 16, "b200": 8, "b300": 16, "gb200": 4}
_EFA_PLUGIN = "/opt/amazon/ofi-nccl/lib/libnccl-net.so"
_MELLANOX, _MULTUS, _GKE = "nvidia.com/mlnxnics", "k8s.v1.cni.cncf.io/networks", "networking.gke.io"
GKE_DRIVER = "/home/kubernetes/bin/nvidia:/usr/local/nvidia"
_ROCE = {"NCCL_IB_GID_INDEX": "3", "UCX_IB_GID_INDEX": "3"}
_RELAXED = {"NCCL_IB_PCI_RELAXED_ORDERING": "1"}


@dataclass(frozen=True, slots=True)
class Network:
    """What a job is given. The site's own settings win over it.

    Attributes:
        devices: A pod's extended resources.
        claim: A DeviceClass and a count, where network cards are claimed and not counted.
        libraries: A folder that goes first on `LD_LIBRARY_PATH`.
        source: A file that sets NCCL's variables.
        daemon: Whether a pod needs GPUDirect-TCPXO's daemon beside its container.
        verbs: Whether it offers InfiniBand's verbs, on which DeepEP builds.
    """

    variables: dict[str, str] = field(default_factory=dict)
    devices: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    tolerations: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    claim: tuple[str, int] | None = None
    libraries: str | None = None
    source: str | None = None
    daemon: bool = False
    verbs: bool = True


def cloud_of(site: Site) -> str | None:
    """The site's cloud, in the spelling of `CLOUDS`."""
    name = site.cloud and _SPELLINGS.get(site.cloud.lower(), site.cloud.lower())
    if name and name not in CLOUDS:
        raise ConfigError(f"--cloud {site.cloud!r} is not known. Choose from {', '.join(CLOUDS)}.", ["--cloud"])
    return name


def network_of(site: Site, gpu: GpuName | None, nodes: int, *, kubernetes: bool) -> Network:
    """A job on one node gets only what lets it onto the node."""
    if (cloud := cloud_of(site)) is None or gpu is None:
        return Network()
    cards = GPUS[gpu].gpus_per_node
    if cloud == "aws":
        found = _aws(gpu, site.image)
    elif cloud == "gcp":
        found = _gcp(gpu, kubernetes)
    elif cloud == "azure":
        found = Network(_RELAXED | {"NCCL_P2P_NET_CHUNKSIZE": "2097152"}, {_MELLANOX: str(cards)})
    elif cloud == "oci":
        found = _oci(gpu, site.limits.get(_MELLANOX, "0" if gpu == "gb200" else str(cards)))
    else:  # The device plugin's own setting names the resource, so the site's name replaces this one.
        found = Network(_RELAXED, {} if has_cards(site) else {"rdma/ib": "1"})
    return found if nodes > 1 else Network(tolerations=found.tolerations)


def _aws(gpu: GpuName, image: str | None) -> Network:
    if gpu == "gb300":  # It has RoCE, on which the EFA plugin crashes.
        return Network(_ROCE | {"NCCL_NET_PLUGIN": "none"}, claim=("roce.networking.k8s.aws", 8))
    variables = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}
    variables["FI_EFA_USE_HUGE_PAGE"] = "0"
    if (tag_of(image or "") or "26.08") >= "26.08":  # From then on NeMo's default plugin cannot drive EFA.
        variables["NCCL_NET_PLUGIN"] = _EFA_PLUGIN
    devices = {"vpc.amazonaws.com/efa": str(_EFA_CARDS[gpu])} if gpu in _EFA_CARDS else {}
    return Network(variables, devices, verbs=False)


def _gcp(gpu: GpuName, kubernetes: bool) -> Network:
    cards = GPUS[gpu].gpus_per_node
    taints = (f"{GPU}=present:NoSchedule", *["kubernetes.io/arch=arm64:NoSchedule"] * (cards == 4))
    if gpu == "a100":  # Its machines have no GPUDirect.
        return Network(tolerations=taints, verbs=False)
    if gpu == "h100":
        return replace(_tcpxo(kubernetes), tolerations=taints)
    names = [f"rdma-{index}" for index in range(cards)]
    return Network(
        {"NCCL_NET": "gIB"},
        {f"{_GKE}.networks/{name}": "1" for name in names},
        _interfaces(names, first=2),
        taints,
        (GKE_DRIVER, "/home/kubernetes/bin/gib:/usr/local/gib") if kubernetes else ("/usr/local/gib",),
        libraries="/usr/local/nvidia/lib64" if kubernetes else "/usr/local/gib/lib64",
        source="/usr/local/gib/scripts/set_nccl_env.sh",
    )


def _tcpxo(kubernetes: bool) -> Network:
    folder, apertures = "/usr/local/nvidia/lib64" if kubernetes else "/var/lib/tcpxo/lib64", "/dev/aperture_devices"
    files = [*(f"nvidia{index}" for index in range(8)), "nvidiactl", "nvidia-uvm", "dmabuf_import_helper"]
    annotations = _interfaces([f"vpc{index}" for index in range(1, 9)], first=1)
    annotations["devices.gke.io/container.tcpxo-daemon"] = "".join(f"- path: /dev/{name}\n" for name in files)
    return Network(
        {"NCCL_NET": "FasTrak", "NCCL_LIB_DIR": folder, "NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY": apertures},
        annotations=annotations,
        mounts=(GKE_DRIVER if kubernetes else folder, apertures),
        libraries=folder,
        source=f"{folder}/nccl-env-profile.sh",
        daemon=True,
        verbs=False,
    )


def _interfaces(networks: list[str], first: int) -> dict[str, str]:
    pairs = [(0, "default"), *enumerate(networks, first)]
    listed = [{"interfaceName": f"eth{index}", "network": name} for index, name in pairs]
    return {f"{_GKE}/default-interface": "eth0", f"{_GKE}/interfaces": json.dumps(listed, separators=(",", ":"))}


def _oci(gpu: GpuName, cards: str) -> Network:
    """A stock GB200 cluster has neither the resource nor the attachment. Each card is attached once."""
    variables = _ROCE | ({} if is_rack(gpu) else {"NCCL_DMABUF_ENABLE": "0"})
    if not (count := int(cards) if cards.isascii() and cards.isdecimal() and len(cards) < 3 else 0):
        return Network(variables)
    return Network(variables, {_MELLANOX: cards}, {_MULTUS: ",".join(["network-operator/sriov-net"] * count)})


def with_network(site: Site, network: Network) -> Site:
    """The site with the network's devices, annotations, tolerations and mounts under its own."""
    limits = network.devices | site.limits
    return replace(
        site,
        limits=limits,
        requests={name: limits[name] for name in network.devices} | site.requests,
        annotations=network.annotations | site.annotations,
        tolerations=list(dict.fromkeys([*network.tolerations, *site.tolerations])),
        mounts=[*network.mounts, *site.mounts],
    )


def has_cards(site: Site) -> bool:
    """Whether its pods are given a network card, as a resource or as a further interface."""
    asked = any("/" in name and name != GPU and count != "0" for name, count in site.limits.items())
    return asked or bool(site.annotations.keys() & {_MULTUS, f"{_GKE}/interfaces"})


def network_warnings(site: Site, network: Network, gpu: GpuName | None, *, kubernetes: bool) -> Iterator[str]:
    """For a job that leaves its NVLink domain, on a site that `with_network` has filled in."""
    if kubernetes and not (has_cards(site) or network.claim):
        fix = "Request" if site.cloud else f"Use --cloud {'|'.join(CLOUDS)}, or request"
        yield (
            "The pods request no RDMA NIC, so unless the cluster injects one, NCCL uses TCP between nodes, which is "
            f"many times slower. {fix} your cluster's RDMA resource, as in --limit rdma/ib=1."
        )
    if cloud_of(site) == "azure" and gpu in ("a100", "h100", "h200") and "NCCL_TOPO_FILE" not in site.env:
        yield (
            "Azure VMs hide their PCI topology from NCCL, which slows NCCL down. Mount the VM's topology file, and "
            "set --env NCCL_TOPO_FILE=PATH."
        )
