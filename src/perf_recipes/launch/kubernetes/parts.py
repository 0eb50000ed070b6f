"""Pieces of manifests that follow from the site: metadata, variables, volumes, resources and NVLink domains."""

import re
from collections.abc import Iterable, Mapping

from perf_recipes.errors import ConfigError
from perf_recipes.launch.kubernetes.text import Manifest, literal
from perf_recipes.launch.mounts import Mount
from perf_recipes.launch.site import Site

GPU = "nvidia.com/gpu"
CLIQUE = "nvidia.com/gpu.clique"
"""The label that the nodes of one NVLink domain share."""
CHANNEL = "compute-domain-channel"
"""The name by which a pod and its container know their claim."""

_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")


def metadata(
    name: str, site: Site, labels: Mapping[str, str] | None = None, annotations: Mapping[str, str] | None = None
) -> Manifest:
    """With no namespace in the site, kubectl supplies its own."""
    more = {"labels": dict(labels or {}) or None, "annotations": dict(annotations or {}) or None}
    return {"name": name, "namespace": site.namespace, **more}


def compute_domain(name: str, site: Site) -> Manifest:
    """`numNodes` is 0, which every version of the driver advises: pods then start as their own nodes join."""
    return {
        "apiVersion": "resource.nvidia.com/v1beta1",
        "kind": "ComputeDomain",
        "metadata": metadata(name, site),
        "spec": {"numNodes": 0, "channel": {"resourceClaimTemplate": {"name": f"{name}-channel"}}},
    }


def pod_claims(domain: Manifest) -> list[Manifest]:
    """A pod's `resourceClaims`. Its container needs `resources(..., claim=True)` as well."""
    return [{"name": CHANNEL, "resourceClaimTemplateName": domain["spec"]["channel"]["resourceClaimTemplate"]["name"]}]


def clique_affinity(labels: Mapping[str, str], *, required: bool = True) -> Manifest:
    """A pod's `affinity` for the NVLink domain of the pods that have these labels."""
    term = {"labelSelector": {"matchLabels": dict(labels)}, "topologyKey": CLIQUE}
    if required:
        return {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    preference = {"weight": 100, "podAffinityTerm": term}
    return {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}}


def resources(site: Site, gpus: int, *, claim: bool = False) -> Manifest:
    """A container's `resources`."""
    if {site.limits.get(GPU), site.requests.get(GPU)} - {None, str(gpus)}:
        raise ConfigError(
            f"The {GPU} request or limit differs from the job's {gpus} GPUs per node. Remove it from --request, "
            "--limit and the site file, and set GPUs per node with -gn.",
            [GPU],
        )
    return {
        "limits": {GPU: str(gpus), **site.limits},
        "requests": {GPU: str(gpus), **site.requests},
        "claims": [{"name": CHANNEL}] if claim else None,
    }


def variables(values: Mapping[str, str], secrets: Iterable[str] = ()) -> list[Manifest]:
    """A container's `env`. A secret is `NAME=SECRET:KEY`, and no message repeats it in case it was the value."""
    entries = {name: {"name": name, "value": literal(value)} for name, value in values.items()}
    referred: dict[str, Manifest] = {}
    for text in secrets:
        if not (found := re.fullmatch(r"([A-Za-z_]\w*)=([a-z0-9][a-z0-9.-]*):([\w.-]+)", text, re.ASCII)):
            raise ConfigError(
                "On Kubernetes, --secret is NAME=SECRET:KEY, such as HF_TOKEN=hugging-face:token. Store the value with "
                "`kubectl create secret generic`.",
                ["--secret"],
            )
        referred[found[1]] = {"name": found[1], "valueFrom": {"secretKeyRef": {"name": found[2], "key": found[3]}}}
    return list((entries | referred).values())


def volumes(mounts: Iterable[Mount], prefix: str = "mount") -> tuple[list[Manifest], list[Manifest]]:
    """A pod's `volumes` and its container's `volumeMounts`."""
    sources: dict[str, Manifest] = {}
    mounted: list[Manifest] = []
    for mount in mounts:
        claim = {"persistentVolumeClaim": {"claimName": mount.source}}
        source = claim if mount.is_claim else {"hostPath": {"path": mount.source}}
        if mount.source.startswith("configmap/"):
            source = {"configMap": {"name": mount.source.partition("/")[2]}}
        volume = sources.setdefault(mount.source, {"name": f"{prefix}-{len(sources)}", **source})
        mounted.append({"name": volume["name"], "mountPath": mount.target, "readOnly": mount.read_only or None})
    return list(sources.values()), mounted


def pull_secrets(site: Site) -> list[Manifest]:
    """A pod's `imagePullSecrets`."""
    return [{"name": name} for name in dict.fromkeys(site.pull_secrets)]


def taints(site: Site) -> list[Manifest]:
    """The `key`, `value` and `effect` of each of the site's tolerations, written as for `kubectl taint`."""
    found = []
    for text in site.tolerations:
        pair, _, effect = text.partition(":")
        key, _, value = pair.partition("=")
        if not key or effect not in ("", *_EFFECTS):
            raise ConfigError(
                f"--toleration {text!r} is not KEY[=VALUE][:EFFECT], with an effect of {', '.join(_EFFECTS)}.",
                ["--toleration"],
            )
        found.append({"key": key, "value": value or None, "effect": effect or None})
    return found


def scheduler(site: Site) -> str | None:
    """The gang scheduler's name."""
    return site.scheduler or ("kai-scheduler" if site.queue else None)


def queue_labels(site: Site) -> dict[str, str]:
    """The label by which the gang scheduler learns a workload's queue."""
    key = "runai/queue" if site.scheduler == "runai-scheduler" else "kai.scheduler/queue"
    return {key: site.queue} if site.queue else {}


def topology_annotations(site: Site, *, required: bool) -> dict[str, str]:
    """For a workload that KAI Scheduler is to keep in one NVLink domain, or in as few as it can."""
    placed = f"kai.scheduler/topology-{'required' if required else 'preferred'}-placement"
    return {"kai.scheduler/topology": site.topology, placed: CLIQUE} if site.topology else {}


def placement(site: Site, affinity: Manifest | None = None) -> Manifest:
    """The keys of a pod's spec that say where it may run, with what it needs to pull its image there."""
    affinity = dict(affinity or {})
    if site.nodes:  # a field selector takes one value, and terms are alternatives
        terms = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]} for node in site.nodes]
        affinity["nodeAffinity"] = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return {
        "schedulerName": scheduler(site),
        "nodeSelector": site.node_selector or None,
        "affinity": affinity or None,
        "tolerations": [{**taint, "operator": "Equal" if taint["value"] else "Exists"} for taint in taints(site)],
        "imagePullSecrets": pull_secrets(site),
    }
