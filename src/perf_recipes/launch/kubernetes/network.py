"""The objects and containers that some clouds' networks need in a pod."""

from perf_recipes.launch.clouds import GKE_DRIVER, Network
from perf_recipes.launch.kubernetes import parts
from perf_recipes.launch.kubernetes.text import Manifest
from perf_recipes.launch.mounts import parse_mounts
from perf_recipes.launch.site import Site

_CLAIM = "network-cards"
_DAEMON = "us-docker.pkg.dev/gce-ai-infra/gpudirect-tcpxo/tcpgpudmarxd-dev:v1.0.9"
_START = "/fts/entrypoint_rxdm_container.sh"


def claim_templates(name: str, site: Site, network: Network, labels: dict[str, str] | None = None) -> list[Manifest]:
    """What `equipped` pods of the job `name` claim their cards from."""
    if network.claim is None:
        return []
    request = {"name": "cards", "exactly": {"deviceClassName": network.claim[0], "count": network.claim[1]}}
    head = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate"}
    spec = {"spec": {"devices": {"requests": [request]}}}
    return [head | {"metadata": parts.metadata(f"{name}-cards", site, labels), "spec": spec}]


def equipped(pod: Manifest, name: str, network: Network) -> Manifest:
    """A pod's spec with the network's claim and daemon."""
    pod, (container, *others) = dict(pod), pod["containers"]
    if network.claim:
        claim = {"name": _CLAIM, "resourceClaimTemplateName": f"{name}-cards"}
        pod["resourceClaims"] = [*(pod.get("resourceClaims") or ()), claim]
        claims = [*(container["resources"].get("claims") or ()), {"name": _CLAIM}]
        pod["containers"] = [container | {"resources": container["resources"] | {"claims": claims}}, *others]
    if network.daemon:
        volumes, container = daemon()
        pod["initContainers"] = [*(pod.get("initContainers") or ()), container]
        pod["volumes"] = [*pod["volumes"], *volumes]
    return pod


def daemon() -> tuple[list[Manifest], Manifest]:
    """GPUDirect-TCPXO's, and its volumes. As an init container that restarts, it ends with the pod's own."""
    volumes, mounts = parts.volumes(parse_mounts([GKE_DRIVER, "/sys:/hostsysfs", "/proc/sys:/hostprocsysfs"]), "tcpxo")
    return volumes, {
        "name": "tcpxo-daemon",
        "image": _DAEMON,
        "restartPolicy": "Always",
        "command": [
            "sh",
            "-c",
            f"chmod +x {_START} && exec {_START} --num_hops=2 --num_nics=8 --uid= --alsologtostderr",
        ],
        "securityContext": {"capabilities": {"add": ["NET_ADMIN", "NET_BIND_SERVICE"]}},
        "env": parts.variables({"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}),
        "volumeMounts": mounts,
    }
