"""Mistakes that an API server accepts inside a custom resource, and that leave a job pending or unjudged."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from perf_recipes import thresholds
from perf_recipes.errors import ConfigError
from perf_recipes.launch.kubernetes.text import Manifest

_DNS_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"(?=[^/]{{1,253}}(?:/|$)){_DNS_LABEL}(?:\.{_DNS_LABEL})*"
_LABEL_VALUE = r"[A-Za-z0-9](?:[-\w.]{0,61}[A-Za-z0-9])?"
_QUANTITY = r"(\d+\.?\d*|\.\d+)([KMGTPE]i|[mkMGTPE]|[eE]\d\d?)?"
# A wrong threshold fails a WorkloadRun when it is over, and one with no measurement always passes.
_MEASURES = {
    "goodputMeasurement": (thresholds.GOODPUT, thresholds.TFLOPS, thresholds.STEP_TIME),
    "bandwidthMeasurement": thresholds.FABRIC_KEYS,
}
_RESERVED_VOLUMES = ("dshm", "config-volume", "mpi-ssh-auth", "kubeflow-trainer-token")


def check_manifests(documents: Sequence[Manifest]) -> None:
    """Raise `ConfigError` with a line for each problem."""
    if found := manifest_problems(documents):
        raise ConfigError("\n".join(found))


def manifest_problems(documents: Sequence[Manifest]) -> list[str]:
    """What is wrong with manifests that are applied together, and that hold every ComputeDomain that they use."""
    templates = {
        (document["metadata"].get("namespace"), document["spec"]["channel"]["resourceClaimTemplate"]["name"])
        for document in documents
        if document["kind"] == "ComputeDomain"
    }
    templates |= {
        (document["metadata"].get("namespace"), document["metadata"]["name"])
        for document in documents
        if document["kind"] == "ResourceClaimTemplate"
    }
    found: list[str] = []
    for document in documents:
        namespace = document["metadata"].get("namespace")
        found += _object(document)
        for part in _mappings(document):
            found += [*_labels(part), *_references(part), *_amounts(part)]
            if "containers" in part:
                found += _pod(part, part["containers"], {name for where, name in templates if where == namespace})
    return list(dict.fromkeys(found))


def _mappings(value: Any) -> Iterator[Manifest]:
    if isinstance(value, dict):
        yield value
        free_form = ("labels", "annotations", "nodeSelector", "matchLabels", "limits", "requests", "data", "inline")
        value = [item for key, item in value.items() if key not in free_form]
    for item in value if isinstance(value, list) else ():
        yield from _mappings(item)


def _object(document: Manifest) -> Iterator[str]:
    kind, name, spec = document["kind"], document["metadata"]["name"], document.get("spec") or {}
    suffix = _longest_suffix(kind, spec)
    if not re.fullmatch(rf"(?=[a-z]){_DNS_LABEL}", name):
        yield (
            f"The name {name!r} must be lower-case letters, digits and dashes, and start with a letter. Change --name."
        )
    elif len(name + suffix) > 63:
        yield (
            f"The name {name} has {len(name)} characters, but the limit for this {kind} is {63 - len(suffix)}: "
            f"NAME{suffix} must fit in 63 characters. Use a shorter --name."
        )
    namespace = document["metadata"].get("namespace")
    if namespace is not None and not (re.fullmatch(_DNS_LABEL, namespace) and len(namespace) < 64):
        yield f"The namespace {namespace!r} must be at most 63 lower-case letters, digits and dashes."
    if kind == "MPIJob" and (roles := set(spec["mpiReplicaSpecs"]) - {"Launcher", "Worker"}):
        yield f"An MPIJob's roles are Launcher and Worker, not {min(roles)}."
    if kind == "WorkloadRun":
        offered = [key for measurement, keys in _MEASURES.items() if spec.get(measurement) for key in keys]
        yield from thresholds.problems(spec.get("thresholds") or {}, offered)
        supplied = [{"name": name} for name in _RESERVED_VOLUMES]
        yield from _pod({**spec, "volumes": [*supplied, *(spec.get("volumes") or ())]}, [spec], None)
        if queue := (spec.get("gangScheduler") or {}).get("queue"):
            yield from _label("kai.scheduler/queue", queue)


def _longest_suffix(kind: str, spec: Manifest) -> str:
    """What an operator adds to the name, to make a pod's host name."""
    if kind in ("TrainJob", "WorkloadRun"):
        return f"-node-0-{(spec.get('trainer') or spec).get('numNodes', 1) - 1}-xxxxx"
    if kind == "MPIJob":
        workers = spec["mpiReplicaSpecs"].get("Worker", {}).get("replicas", 1)
        return max("-launcher", f"-worker-{workers - 1}", key=len)
    return ""


def _labels(part: Manifest) -> Iterator[str]:
    for key in ("labels", "nodeSelector", "matchLabels"):
        for name, value in (part.get(key) or {}).items():
            yield from _label(name, value)
    for name in part.get("annotations") or ():
        yield from _label(name, "")
    for taint in [*(part.get("tolerations") or ()), *(part.get("taintSelectors") or ())]:
        if taint.get("key"):
            yield from _label(taint["key"], taint.get("value") or "")


def _label(key: str, value: str) -> Iterator[str]:
    rule = "at most 63 letters, digits, dashes, dots and underscores, with a letter or digit at each end"
    if not re.fullmatch(rf"(?:{_SUBDOMAIN}/)?{_LABEL_VALUE}", key, re.ASCII):
        yield f"The key {key!r} must be {rule}, after an optional prefix such as example.com/."
    if value and not re.fullmatch(_LABEL_VALUE, value, re.ASCII):
        yield f"The value {value!r} of {key} must be {rule}."


def _references(part: Manifest) -> Iterator[str]:
    names = [("pull secret", secret["name"]) for secret in part.get("imagePullSecrets") or ()]
    names += [("node", node) for node in part.get("nodeNames") or ()]
    names += [("node", node) for term in part.get("matchFields") or () for node in term["values"]]
    names += [("volume claim", part.get("claimName")), ("scheduler", part.get("schedulerName"))]
    names += [("RuntimeClass", part.get("runtimeClassName")), ("ConfigMap", (part.get("configMap") or {}).get("name"))]
    for noun, name in names:
        if name is not None and not re.fullmatch(rf"{_SUBDOMAIN}", name):
            yield f"The {noun} name {name!r} is invalid: use lower-case letters, digits, dashes and dots."
    if not re.fullmatch(r"[a-zA-Z0-9][\w.:/@-]*(?<!\.sqsh)", image := part.get("image", "none"), re.ASCII):
        yield f"Kubernetes cannot pull the image {image!r}. Write it like nvcr.io/nvidia/nemo:26.10.00."


def _amounts(part: Manifest) -> Iterator[str]:
    limits, requests = part.get("limits") or {}, part.get("requests") or {}
    if isinstance(requests, list):  # those of a claim
        return
    for name, text in [*limits.items(), *requests.items()]:
        if not re.fullmatch(rf"cpu|memory|ephemeral-storage|hugepages-\w+|{_SUBDOMAIN}/{_LABEL_VALUE}", name):
            yield f"Unknown resource {name!r}. Use cpu, memory, ephemeral-storage, or one like rdma/ib."
        elif _quantity(text) is None:
            yield f"{text!r} is not a valid quantity of {name}. Write it like 64 or 500Gi."
    for name, text in requests.items():
        asked, most = _quantity(text), _quantity(limits.get(name, ""))
        if "/" in name and asked != most:
            yield f"The request for {name}, {text}, requires an equal limit. Use --limit {name}={text}."
        elif asked is not None and most is not None and asked > most:
            yield (
                f"The request for {name}, {text}, exceeds its limit, {limits[name]}. Lower --request or raise --limit."
            )


def _quantity(text: object) -> Decimal | None:
    if not (found := re.fullmatch(_QUANTITY, str(text), re.ASCII)):
        return None
    number, unit = Decimal(found[1]), found[2] or "e0"
    if unit[-1].isdigit():
        return number.scaleb(int(unit[1:]))
    power = -1 if unit == "m" else "KMGTPE".index(unit[0].upper()) + 1
    return number * Decimal(1024 if unit.endswith("i") else 1000) ** power


def _pod(pod: Manifest, containers: list[Manifest], templates: set[str] | None) -> Iterator[str]:
    """`templates` is None where a controller adds the pod's claims."""
    volumes = [volume["name"] for volume in pod.get("volumes") or ()]
    for name in volumes:
        if volumes.count(name) > 1:
            yield f"Two volumes are named {name}. Rename one."
    used = set()
    for container in [*containers, *(pod.get("initContainers") or ())]:
        used |= {claim["name"] for claim in (container.get("resources") or {}).get("claims") or ()}
        paths = [mount["mountPath"] for mount in container.get("volumeMounts") or ()]
        for mount in container.get("volumeMounts") or ():
            if mount["name"] not in volumes:
                yield f"A container mounts the volume {mount['name']}, which its pod does not have."
            if paths.count(mount["mountPath"]) > 1:
                yield f"Two volumes are mounted at {mount['mountPath']}. Move one."
    if templates is None:
        return
    claims = {claim["name"]: claim.get("resourceClaimTemplateName") for claim in pod.get("resourceClaims") or ()}
    for name in sorted(used - claims.keys()):
        yield f"A container uses the claim {name}, which is not among its pod's resourceClaims."
    for name, template in claims.items():
        if template is not None and template not in templates:
            yield (
                f"The claim {name} refers to the template {template}, which no ComputeDomain in the namespace creates."
            )
        if name not in used:
            yield f"No container uses the pod's claim {name}, so none would get its IMEX channel."
