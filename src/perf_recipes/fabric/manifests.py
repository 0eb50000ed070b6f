"""Kubernetes manifests that test a fabric. An API server has accepted them; no operator or GPU has run them."""

import shlex

from perf_recipes.errors import ConfigError
from perf_recipes.fabric.sweep import IMAGE, Sweep, at_site, environment, network_for, nodes_in_rack, rank_command
from perf_recipes.launch import clouds, durations
from perf_recipes.launch.kubernetes import parts
from perf_recipes.launch.kubernetes.lint import check_manifests
from perf_recipes.launch.kubernetes.network import claim_templates, equipped
from perf_recipes.launch.kubernetes.text import Manifest, literal, to_yaml
from perf_recipes.launch.mounts import parse_mounts
from perf_recipes.launch.site import Site

_WAIT = """\
# A worker's name resolves once it runs, and its sshd starts a moment later.
for worker in $(seq 0 {last}); do
  until getent hosts {name}-worker-$worker.{name} >/dev/null; do [ $SECONDS -lt 3600 ] || exit 1; sleep 2; done
done
sleep 5
"""
_CHANNELS = "/dev/nvidia-caps-imex-channels"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def imex_manifest(site: Site | None = None) -> str:
    """A ComputeDomain, and a pod that succeeds only if it is given an IMEX channel."""
    site = site or Site()
    site = clouds.with_network(site, clouds.network_of(site, "gb200", 1, kubernetes=True))  # for its tolerations
    name = site.name or "imex-channel-injection"
    domain, placement = parts.compute_domain(name, site), parts.placement(site)
    placement["affinity"] = placement["affinity"] or {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": [{}]}}}
    for term in placement["affinity"]["nodeAffinity"][_REQUIRED]["nodeSelectorTerms"]:
        term["matchExpressions"] = [{"key": parts.CLIQUE, "operator": "Exists"}]
    container = {
        "name": "check",
        "image": "ubuntu:22.04",
        "command": ["sh", "-c", f"ls -la {_CHANNELS} && test -c {_CHANNELS}/channel0"],
        "resources": {"claims": [{"name": parts.CHANNEL}]},
    }
    spec = {
        "restartPolicy": "Never",
        **placement,
        "resourceClaims": parts.pod_claims(domain),
        "containers": [container],
    }
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": parts.metadata(name, site, parts.queue_labels(site))}
    comment = f"The pod completes if it has an IMEX channel: `kubectl logs {name}` then lists channel0."
    return _text([domain, pod | {"spec": spec}], f"{comment}\nDelete both objects before the next job.")


def mpijob_manifest(sweep: Sweep, site: Site | None = None, *, runtime_class: str | None = "nvidia") -> str:
    """An MPIJob that runs nccl-tests, after its ComputeDomain on systems whose NVLink spans nodes.

    The default `runtime_class` gives way to the site's, and to none on a cloud, whose nodes need none.
    """
    sweep = at_site(sweep, site := site or Site())
    network, (nodes, gpus), rack = network_for(sweep, site, kubernetes=True), sweep.shape, nodes_in_rack(sweep, site)
    site = clouds.with_network(site, network)
    if runtime_class == "nvidia":
        runtime_class = site.runtime_class or ("nvidia" if clouds.cloud_of(site) in (None, "infiniband") else None)
    if site.nodes and len(set(site.nodes)) < nodes:
        raise ConfigError(
            f"--node names {len(set(site.nodes))} nodes, but the job needs {nodes}. List more nodes, or lower --nodes."
        )
    name = site.name or f"nccl-tests-{sweep.gpu}"
    domain = parts.compute_domain(name, site) if rack > 1 else None
    # A pod's own variables do not reach ranks that start over ssh, so mpirun passes them on.
    values = environment(sweep, site, network)
    if site.annotations and clouds.has_cards(site):  # UCX would try the further interfaces, which may not route.
        values = {"UCX_NET_DEVICES": "eth0"} | values
    container = {
        "image": site.image or IMAGE,
        "imagePullPolicy": "IfNotPresent",
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},
        "env": parts.variables(values),
    }
    waiting = ["bash", "-c", literal(_WAIT.format(last=nodes - 1, name=name))]
    commands = [rank_command(sweep, collective, site, network) for collective in sweep.collectives]
    launcher = {
        **parts.placement(site),
        "initContainers": [{"name": "wait-for-dns", "image": container["image"], "command": waiting}],
        "containers": [
            {"name": "launcher", **container, "command": list(map(literal, _mpirun(sweep, values, commands)))}
        ],
    }
    volumes, mounts = parts.volumes(parse_mounts(site.mounts))
    volumes.append({"name": "dshm", "emptyDir": {"medium": "Memory", "sizeLimit": "64Gi"}})
    mounts.append({"name": "dshm", "mountPath": "/dev/shm"})
    own, affinity = {"perf-recipes/nccl-tests-worker": name}, None
    if domain:
        volumes.append({"name": "nvidia-caps", "hostPath": {"path": "/dev/nvidia-caps", "type": "Directory"}})
        mounts.append({"name": "nvidia-caps", "mountPath": "/dev/nvidia-caps"})
        affinity = parts.clique_affinity(own, required=nodes <= rack)
    resources = parts.resources(site, gpus, claim=bool(domain))
    worker = {
        **parts.placement(site, affinity),
        "runtimeClassName": runtime_class or None,
        "resourceClaims": parts.pod_claims(domain) if domain else None,
        "containers": [{"name": "worker", **container, "resources": resources, "volumeMounts": mounts}],
        "volumes": volumes,
    }
    queue = parts.queue_labels(site)
    deadline = durations.seconds(site.time, "--time") if site.time else None
    spec = {
        "slotsPerWorker": gpus,
        "launcherCreationPolicy": None if parts.scheduler(site) else "WaitForWorkersReady",  # A gang starts whole.
        "runPolicy": {"cleanPodPolicy": "Running", "activeDeadlineSeconds": deadline, "backoffLimit": 0},
        "mpiReplicaSpecs": {
            "Launcher": _role(1, queue, {}, launcher),
            "Worker": _role(nodes, own | queue, site.annotations, equipped(worker, name, network)),
        },
    }
    topology = parts.topology_annotations(site, required=nodes <= rack) if domain else {}
    metadata = parts.metadata(name, site, queue, topology)
    job = {"apiVersion": "kubeflow.org/v2beta1", "kind": "MPIJob", "metadata": metadata}
    logs = f"kubectl logs{f' -n {site.namespace}' if site.namespace else ''} -f job/{name}-launcher"
    comment = f"nccl-tests on {nodes} nodes of {gpus} x {sweep.gpu}. Once it runs:\n  {logs} | "
    comment += f"perf-recipes fabric check --gpu {sweep.gpu} -"
    return _text([*([domain] if domain else []), *claim_templates(name, site, network), job | {"spec": spec}], comment)


def _mpirun(sweep: Sweep, values: dict[str, str], programs: list[list[str]]) -> list[str]:
    nodes, gpus = sweep.shape
    words = ["mpirun", "--allow-run-as-root", "--tag-output", "-np", str(nodes * gpus), "-N", str(gpus)]
    words += ["-bind-to", "none", "-map-by", "slot", "-mca", "coll_hcoll_enable", "0"]
    inherited = [name for name in ("PATH", "LD_LIBRARY_PATH") if name not in values]
    for entry in (*inherited, *(f"{name}={value}" for name, value in values.items())):
        words += ["-x", entry]
    commands = [words + program for program in programs]
    return commands[0] if len(commands) == 1 else ["sh", "-ec", "\n".join(map(shlex.join, commands)) + "\n"]


def _role(replicas: int, labels: dict[str, str], annotations: dict[str, str], pod: Manifest) -> Manifest:
    """Nothing is tried again: the log is the last try's, so a fault that comes and goes would pass."""
    metadata = {"labels": labels or None, "annotations": annotations or None}
    template = {"metadata": metadata if labels or annotations else None, "spec": pod}
    return {"replicas": replicas, "restartPolicy": "Never", "template": template}


def _text(documents: list[Manifest], comment: str) -> str:
    check_manifests(documents)
    return to_yaml(documents, comment)
