"""A WorkloadRun for NVIDIA's Cluster Readiness Engine, which adds the runtime, the network and the ComputeDomain."""

from perf_recipes import thresholds
from perf_recipes.errors import ConfigError
from perf_recipes.launch import durations, pod
from perf_recipes.launch.clouds import has_cards
from perf_recipes.launch.job import Driver, Job, prepare
from perf_recipes.launch.kubernetes import network, parts
from perf_recipes.launch.kubernetes.text import Manifest
from perf_recipes.launch.placement import START_UP, sufficient_seconds
from perf_recipes.launch.result import Launch
from perf_recipes.launch.site import API_GROUPS, WORKLOADRUN, Site
from perf_recipes.launch.trainjob import TRAINER
from perf_recipes.published_runs import compare
from perf_recipes.resolve.stages import Subject

_THROUGHPUT = "logger.log_throughput"


def workloadrun(words: Subject | Driver, site: Site) -> Launch:
    """One manifest, which `nvcrectl workloadrun run` takes as well as `kubectl`."""
    if (group := site.api_group or API_GROUPS[0]) not in API_GROUPS:
        raise ConfigError(f"--api-group must be {' or '.join(API_GROUPS)}, not {group!r}.", ["--api-group"])
    job = prepare(words, site)
    if not job.driver and not job.cfg.get(_THROUGHPUT) and not job.resolution.is_typed(_THROUGHPUT):
        line = words if isinstance(words, list | tuple) else [job.cfg, *["--force"] * job.resolution.force]
        job = prepare([*line, f"{_THROUGHPUT}=true"], site)  # the engine reads TFLOP/s from the log
    _check(job)
    shape, contents, scheduler = job.shape, pod.contents(job), parts.scheduler(site)
    daemon_volumes, daemon = network.daemon() if job.network.daemon else ([], None)
    # The engine's clock also runs while the image is pulled, before a driver's starts.
    timeout = durations.for_go(job.limit(START_UP + job.driver.seconds if job.driver else sufficient_seconds(job.cfg)))
    trains = not job.driver  # A driver's output has no steps for the engine to read.
    spec = {
        "image": job.image,
        "imagePullSecrets": parts.pull_secrets(site),
        "numNodes": shape.nodes,
        "gpusPerNode": shape.gpus_per_node,
        "enableMNNVL": shape.links_nodes or None,
        "target": _target(site),
        "gangScheduler": {"schedulerName": scheduler, "queue": site.queue} if scheduler else None,
        "orchestration": {"timeoutPerJob": timeout},
        "goodputMeasurement": {"logProfileRef": "megatron-bridge", "sampleInterval": "10s"} if trains else None,
        "thresholds": (_thresholds(job) or None) if trains else None,
        "resources": parts.resources(job.site, shape.gpus_per_node),
        "framework": {"exec": {"command": pod.COMMAND}},
        "config": {"inline": {pod.SCRIPT: contents.script}},
        "initContainers": [*contents.init_containers, *filter(None, [daemon])],
        "volumes": [*contents.volumes, *daemon_volumes],
        "volumeMounts": contents.volume_mounts,
        "env": contents.env,
        "overrides": _overrides(job, timeout),
    }
    head = {"apiVersion": f"{group}/v1alpha1", "kind": "WorkloadRun", "metadata": parts.metadata(job.name, site)}
    notes = [
        "numNodes is a group size: the Cluster Readiness Engine splits all matching nodes into groups of "
        f"{shape.nodes}, and runs",
        "this job in each group. --node and --node-selector limit the nodes that match.",
    ]
    return pod.finish(WORKLOADRUN, job, [{**head, "spec": spec}], notes)


def _overrides(job: Job, timeout: str) -> list[Manifest]:
    """The engine applies these after its own, whose topology key may not be an NVLink domain's, or may be absent."""
    site = job.site
    locking = {"capabilities": {"add": ["IPC_LOCK"]}} if has_cards(site) else None
    tolerations = parts.placement(site)["tolerations"] if job.network.tolerations else []
    pods: Manifest = {"runtimeClassName": site.runtime_class, "tolerations": tolerations}
    pods["terminationGracePeriodSeconds"] = job.save_seconds if job.resumes else None
    orchestration = {
        "topology": {"topologyKey": parts.CLIQUE} if job.shape.links_nodes else None,
        # It replaces the engine's own whole, so it repeats the time limit.
        "execution": {"timeoutPerJob": timeout, "retryFailedGroups": job.restarts} if job.restarts else None,
    }
    override: Manifest = {"orchestration": orchestration} if any(orchestration.values()) else {}
    if site.annotations or locking or any(pods.values()):
        pods["containers"] = [{"name": "node", "securityContext": locking}]
        template = {"metadata": {"annotations": site.annotations} if site.annotations else None, "spec": pods}
        nodes = {"name": "node", "template": {"spec": {"template": template}}}
        head = {"apiVersion": TRAINER, "kind": "TrainingRuntime", "metadata": {"name": f"{job.name}-runtime"}}
        override["dependencies"] = [head | {"spec": {"template": {"spec": {"replicatedJobs": [nodes]}}}}]
    return [{"when": {}, **override}] if override else []


def _thresholds(job: Job) -> dict[str, str]:
    """The engine measures no tokens, so a threshold on them becomes one on the step time."""
    cfg, tests = job.cfg, dict(job.site.thresholds)
    for problem in thresholds.problems(tests, (thresholds.GOODPUT, *thresholds.SPEED_KEYS)):
        raise ConfigError(problem, ["--threshold"])
    tokens = cfg.train.global_batch_size * cfg.model.seq_length / cfg.target.num_gpus
    products = {thresholds.TOKENS: tokens}
    if thresholds.PUBLISHED in tests:
        if (found := compare(cfg, cfg.target.gpu, tokens)).ratio is None:
            message = (
                f"{thresholds.PUBLISHED} requires a comparable published result, but {found.why_not}. Use another "
                "metric."
            )
            raise ConfigError(message, ["--threshold"])
        products[thresholds.PUBLISHED] = found.ratio  # that of a step of one second
    for key, product in products.items():
        if key in tests:
            test = thresholds.on_reciprocal(tests.pop(key), product)
            tests[thresholds.STEP_TIME] = thresholds.both(tests.get(thresholds.STEP_TIME), test)
    return tests


def _target(site: Site) -> Manifest | None:
    """The engine tolerates the taints by which it selects nodes, and has no other way to be told of them."""
    if not (site.node_selector or site.nodes or site.tolerations):
        return None
    selector = {"nvidia.com/gpu.present": "true", **site.node_selector}
    return {"nodeSelector": selector, "nodeNames": site.nodes, "taintSelectors": parts.taints(site)}


def _check(job: Job) -> None:
    site, cfg, shape = job.site, job.cfg, job.shape
    if "avgTFLOPsPerGPU" in site.thresholds and not cfg.get(_THROUGHPUT):
        job.refuse(
            "--threshold",
            f"With {_THROUGHPUT}=false, avgTFLOPsPerGPU is not measured. Remove that override or the threshold.",
        )
    if site.thresholds and cfg.train.train_iters <= 5:
        job.warn(
            "--threshold",
            "--threshold has no steps to measure: the Cluster Readiness Engine counts the first 5 as warm-up. Raise "
            "-ms.",
        )
    if site.queue and site.scheduler == "runai-scheduler":
        job.warn(
            "--queue",
            "--queue has no effect with Run:ai: the Cluster Readiness Engine sets only KAI Scheduler's queue label.",
        )
    for mount in job.mounts:
        if mount.target in (pod.CONFIG, "/dev/shm"):
            job.refuse(
                "--mount",
                f"--mount cannot use {mount.target}, which the Cluster Readiness Engine mounts itself. Choose another "
                "path.",
            )
    if site.nodes and len(set(site.nodes)) < shape.nodes:
        job.refuse("--node", f"The job needs {shape.nodes} nodes, but --node lists only {len(set(site.nodes))}.")
    if job.driver and len(set(site.nodes)) != shape.nodes:
        job.refuse(
            "--node",
            f"The Cluster Readiness Engine runs the job once per group of {shape.nodes} nodes, and each group would "
            "spend the whole budget. List exactly one group's nodes with --node, or use trainjob.",
        )
    elif (job.out or cfg.checkpoint.save) and len(set(site.nodes)) != shape.nodes:
        job.warn(
            "--out",
            f"The job runs once per group of {shape.nodes} nodes, and all groups would write to the same directory. "
            "List exactly one group's nodes with --node.",
        )
    if not (job.out or site.log_dir or job.driver):
        job.warn(
            "--log-dir",
            "The Cluster Readiness Engine deletes the pods of a run that fails or misses a threshold, and their logs "
            "and run directory are lost. Keep the directory with --mount CLAIM:/runs --log-dir /runs, or the logs "
            "with --submit --wait.",
        )
    if shape.may_be_cut:
        job.warn(
            "-ep",
            "The job spans racks, and the Cluster Readiness Engine does not order ranks by rack, so it will split "
            f"groups of {shape.group} ranks that require NVLink: expect a crash or a far slower run. Use `launch "
            "trainjob` with Kueue, or Slurm.",
        )
    if shape.links_nodes and cfg.target.gpu not in ("gb200", "gb300"):
        job.warn(
            "-g",
            "The Cluster Readiness Engine is known to add a ComputeDomain on GB200 and GB300 only. If yours adds "
            f"none on {cfg.target.gpu}, use `launch trainjob`.",
        )
