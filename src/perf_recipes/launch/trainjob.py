"""A Kubeflow TrainJob with a runtime of its own. It fits Trainer 2.1 to 2.3, whose TrainJobs differ in pod details."""

from perf_recipes.launch import pod
from perf_recipes.launch.clouds import has_cards
from perf_recipes.launch.job import Job, Work, prepare
from perf_recipes.launch.kubernetes import network, parts
from perf_recipes.launch.kubernetes.text import Manifest
from perf_recipes.launch.result import Launch
from perf_recipes.launch.site import TRAINJOB, Site

TRAINER = "trainer.kubeflow.org/v1alpha1"
_KUEUE = "kueue.x-k8s.io"


def trainjob(words: Work, site: Site) -> Launch:
    """The script's ConfigMap, a ComputeDomain where NVLink joins the nodes, a TrainingRuntime and the TrainJob."""
    job = prepare(words, site)
    site, name, shape, contents = job.site, job.name, job.shape, pod.contents(job)
    if site.nodes and len(set(site.nodes)) < shape.nodes:
        job.refuse("--node", f"The job needs {shape.nodes} nodes, but --node lists only {len(set(site.nodes))}.")
    own = {"app.kubernetes.io/instance": name}
    labels = {**site.labels, **parts.queue_labels(site), **own}
    domain = parts.compute_domain(name, site) if shape.links_nodes else None
    topology = parts.topology_annotations(site, required=not shape.leaves_nvlink) if domain else {}
    pods = {
        "metadata": {"labels": labels, "annotations": (_slices(job) | site.annotations) or None},
        "spec": network.equipped(_pod(job, contents, domain, own), name, job.network),
    }
    nodes = {
        "metadata": {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}},
        "spec": {"backoffLimit": 0, "activeDeadlineSeconds": job.limit(0) or None, "template": pods},
    }
    job_set = {"failurePolicy": {"maxRestarts": job.restarts}, "replicatedJobs": [{"name": "node", "template": nodes}]}
    documents = [
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": parts.metadata(name, site, own),
            "data": {pod.SCRIPT: contents.script},
        },
        *([domain | {"metadata": parts.metadata(name, site, own)}] if domain else []),
        *network.claim_templates(name, site, job.network, own),
        {
            "apiVersion": TRAINER,
            "kind": "TrainingRuntime",
            "metadata": parts.metadata(name, site, {"trainer.kubeflow.org/framework": "torch", **own}),
            "spec": {"mlPolicy": {"numNodes": shape.nodes, "torch": {}}, "template": {"spec": job_set}},
        },
        {
            "apiVersion": TRAINER,
            "kind": "TrainJob",
            "metadata": parts.metadata(name, site, labels, topology),
            "spec": {
                "runtimeRef": {"apiGroup": "trainer.kubeflow.org", "kind": "TrainingRuntime", "name": name},
                "trainer": {"numNodes": shape.nodes, "numProcPerNode": shape.gpus_per_node},
            },
        },
    ]
    return pod.finish(TRAINJOB, job, documents, [])


def _pod(job: Job, contents: pod.Contents, domain: Manifest | None, own: dict[str, str]) -> Manifest:
    shape = job.shape
    affinity = parts.clique_affinity(own, required=not shape.leaves_nvlink) if domain else None
    pins_memory = has_cards(job.site) or job.network.claim  # A network card does, and needs IPC_LOCK for it.
    container = {
        "name": "node",
        "image": job.image,
        "command": pod.COMMAND,
        "resources": parts.resources(job.site, shape.gpus_per_node, claim=domain is not None),
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}} if pins_memory else None,
        "volumeMounts": [
            {"name": "script", "mountPath": pod.CONFIG},
            {"name": "shared-memory", "mountPath": "/dev/shm"},
            *contents.volume_mounts,
        ],
        "env": contents.env,
    }
    return {
        **parts.placement(job.site, affinity),
        "runtimeClassName": job.site.runtime_class,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": job.save_seconds if job.resumes else None,
        "resourceClaims": parts.pod_claims(domain) if domain else None,
        "initContainers": contents.init_containers,
        "containers": [container],
        "volumes": [
            {"name": "script", "configMap": {"name": job.name}},
            {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
            *contents.volumes,
        ],
    }


def _slices(job: Job) -> dict[str, str]:
    """Affinity cannot say that each run of ranks needs a rack, and Kueue's topology-aware scheduling can."""
    shape = job.shape
    if not shape.may_be_cut:
        return {}
    if shape.segment and f"{_KUEUE}/queue-name" in job.site.labels:
        topology, size = f"{_KUEUE}/podset-slice-required-topology", f"{_KUEUE}/podset-slice-size"
        return {topology: parts.CLIQUE, size: str(shape.segment)}
    job.warn(
        "--label",
        f"The job spans racks, and pod affinity cannot keep each group of {shape.group} ranks in one rack. Kueue's "
        f"topology-aware scheduling can: use --label {_KUEUE}/queue-name=QUEUE.",
    )
    return {}
