"""A checked recipe and a site, with all that the three launchers share."""

import argparse
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from perf_recipes import catalog
from perf_recipes.checks import Problem, check
from perf_recipes.config import ConfigContainer, to_yaml
from perf_recipes.errors import ConfigError
from perf_recipes.findings import findings_of
from perf_recipes.launch import clouds, durations, environment
from perf_recipes.launch.images import choose_image, resolve_on_image, without_answered
from perf_recipes.launch.mounts import Mount, holder, parse_mounts
from perf_recipes.launch.placement import Shape, seconds_at_peak, shape_of
from perf_recipes.launch.site import Site, racks_of, whole_number
from perf_recipes.resolve import Resolution, add_flags, resolve
from perf_recipes.resolve.flags import Parser
from perf_recipes.resolve.stages import Subject, parse_command_line
from perf_recipes.runtime.faults.stops import is_worth_saving

_NAME_LENGTH = 40


@dataclass(frozen=True, slots=True)
class RecipeFile:
    """A recipe from this machine, which travels inside the job's script."""

    name: str
    text: str
    function: str | None = None


@dataclass(frozen=True, slots=True)
class Program:
    """A module of this package, to be run in place of training, with the same software and network.

    Attributes:
        gpu: `None` for CPU nodes.
        ranks: Whether torchrun starts it once for each GPU. Otherwise each node runs it once.
    """

    module: str
    words: Sequence[str]
    gpu: str | None
    nodes: int
    gpus_per_node: int
    ranks: bool


@dataclass(frozen=True, slots=True)
class Request:
    """A command line as the cluster will resolve it, not yet checked.

    Attributes:
        words: Those of a rank, less `--out` and a recipe that is a file.
        left_out: A warning for each feature that was turned off for the image's sake.
    """

    resolution: Resolution
    words: list[str]
    recipe_file: RecipeFile | None
    out: str | None
    left_out: list[Problem]


@dataclass(frozen=True, slots=True)
class Driver:
    """A module of this package that each node runs in place of torchrun, to start short runs one after another.

    Attributes:
        words: Its first arguments. The request's follow them.
        request: Its resolution gives the job's shape, image and environment.
        seconds: How long it may hold the nodes. It ends by itself within that.
    """

    module: str
    words: Sequence[str]
    request: Request
    seconds: int


Work = Subject | Program | Driver


@dataclass(frozen=True, slots=True)
class Job:
    """What to run.

    Attributes:
        words: The command line of a rank, less `--out` and a recipe that is a file.
        site: With what its cloud adds.
        image: `None` on Slurm without a container.
        problems: Launchers add their own, and then call `conclude`.
    """

    resolution: Resolution
    site: Site
    name: str
    words: list[str]
    recipe_file: RecipeFile | None
    out: str | None
    shape: Shape
    image: str | None
    variables: dict[str, str]
    mounts: list[Mount]
    network: clouds.Network
    problems: list[Problem] = field(default_factory=list)
    program: Program | None = None
    driver: Driver | None = None

    @property
    def cfg(self) -> ConfigContainer:
        return self.resolution.config

    @property
    def resumes(self) -> bool:
        """Whether it saves when it must end."""
        return is_worth_saving(self.cfg) and not self.driver

    @property
    def save_seconds(self) -> int:
        return durations.seconds(self.site.save_time or "10m", "--save-time")

    @property
    def restarts(self) -> int:
        """How often Kubernetes starts it again after a failure."""
        usual = 3 if self.cfg.checkpoint.save_interval else 0
        return whole_number(self.site.restarts, "--restarts") if self.site.restarts else usual

    @property
    def summary(self) -> str:
        """One printable line, for a comment."""
        target, shape = self.cfg.target, self.shape
        kind = "rank" if target.proxy == "local" else f"{target.gpu or ''} GPU".strip()
        nodes = f"{shape.nodes} node{'s' * (shape.nodes > 1)}"
        each = f"{shape.gpus_per_node} {kind}{'s' * (shape.gpus_per_node > 1)}"
        what = self.program.module if self.program else target.recipe or "A recipe"
        command = "tune" if self.driver else "launch"
        return f"{ascii(what)[1:-1]} on {nodes} of {each}, from `perf-recipes {command}`."

    def warn(self, flag: str, message: str) -> None:
        self.problems.append(Problem((flag,), message, is_warning=True))

    def refuse(self, flag: str, message: str) -> None:
        """An error, which `--force` makes a warning."""
        self.problems.append(Problem((flag,), message, is_warning=self.resolution.force))

    def limit(self, default: int, *, requeues: bool = False) -> int:
        """The time limit in seconds, with a warning if it is one that the run cannot meet."""
        if self.site.time is None:
            return default
        given, precision = durations.seconds(self.site.time, "--time"), self.cfg.mixed_precision
        least = seconds_at_peak(self.cfg) / (6 if precision.fp4 else 2 if precision.fp8 else 1)
        if given < least and not requeues:
            needed = durations.for_go(int(least))
            self.warn(
                "--time",
                f"--time {self.site.time} is too short: even at the GPUs' peak FLOP/s, training takes {needed}.",
            )
        return given

    def warn_of_unmounted_paths(self, mounts: Sequence[Mount], *, relative_too: bool) -> None:
        """For a job in a container. A path may yet be in its image."""
        for key, path in _inputs(self.resolution):
            if (relative_too or path.startswith(("/", ".."))) and not holder(path, mounts):
                self.warn(
                    "--mount",
                    f"{key} {path!r} is not under any --mount, so the job will find it only if it is in the image.",
                )

    def conclude(self) -> list[str]:
        """Raise every error at once, or return the warnings."""
        findings_of(self.problems).raise_errors()
        return list(dict.fromkeys(problem.message for problem in self.problems))


def prepare(words: Work, site: Site, *, container: bool = True, kubernetes: bool = True) -> Job:
    """Resolve and check a config or a command line as the cluster will: this shell's variables play no part."""
    if isinstance(words, Program):
        return _program_job(words, site, container=container, kubernetes=kubernetes)
    request = words.request if isinstance(words, Driver) else read_request(words, site, container=container)
    resolution, rest = request.resolution, request.words
    findings = check(resolution, racks=racks_of(site))
    findings.raise_errors()
    if resolution.config.target.backend is None:  # A node whose GPUs are gone would otherwise choose its CPU.
        resolution.set_typed("target.backend", "nvidia", "--backend")
        rest = [*rest, "--backend", "nvidia"]
    job = _placed(resolution, site, rest, container=container, kubernetes=kubernetes)
    problems = [*without_answered(findings.warnings, job.image), *request.left_out, *job.problems]
    driver = words if isinstance(words, Driver) else None
    return replace(job, recipe_file=request.recipe_file, out=request.out, problems=problems, driver=driver)


def read_request(words: Subject, site: Site, *, container: bool) -> Request:
    """Resolve a config or a command line, and find the words by which a rank will do the same."""
    if isinstance(words, ConfigContainer | Resolution | argparse.Namespace):
        args, left_out, resolution = _parse([]), list[Problem](), resolve(words, environ=site.env)
    else:
        args = _parse(words)
        resolution, left_out = resolve_on_image(args, site.image if container else None, site.env)
    if isinstance(words, Sequence) and not (args.config or args.config_file):
        recipe_file, rest = _as_given([words] if isinstance(words, str) else list(map(str, words)), args.recipe)
        rest += [word for problem in left_out for word in problem.fix]
    else:  # No rank could repeat the command line, so the config travels resolved.
        recipe_file, rest = RecipeFile("recipe.yaml", to_yaml(resolution.config)), ["--force"] * resolution.force
        rest += ["--save_config_filepath", args.save_config_filepath] * bool(args.save_config_filepath)
    return Request(resolution, rest, recipe_file, args.out, left_out)


def _as_given(words: list[str], recipe: str | None) -> tuple[RecipeFile | None, list[str]]:
    """The recipe, if it is a file, and the words less that and `--out`."""
    recipe_file, rest = _recipe_file(recipe), _without([word for word in words if word != "--"], "--out")
    if recipe and recipe_file:
        rest = shorter if (shorter := _without(rest, "--recipe")) != rest else _less(rest, recipe)
    return recipe_file, rest


def _program_job(program: Program, site: Site, *, container: bool, kubernetes: bool) -> Job:
    """Its config holds a target and nothing else, and needs no library of the image but torch."""
    cfg = ConfigContainer()
    cfg.target.gpu, cfg.target.gpus_per_node = program.gpu, program.gpus_per_node
    cfg.target.num_gpus, cfg.target.backend = program.nodes * program.gpus_per_node, "portable"
    cfg.target.proxy = None if program.gpu else "local"
    job = _placed(Resolution(cfg), site, list(program.words), container=container, kubernetes=kubernetes)
    return replace(job, program=program)


def _placed(resolution: Resolution, site: Site, words: list[str], *, container: bool, kubernetes: bool) -> Job:
    cfg = resolution.config
    image, lacks = choose_image(cfg, site.image) if container else (None, [])
    name, shape = site.name or _default_name(cfg), shape_of(cfg, racks_of(site))
    network = clouds.network_of(site, cfg.target.gpu, shape.nodes, kubernetes=kubernetes)
    variables = environment.job_variables(cfg, site, network, container=container)
    site = clouds.with_network(site, network)
    mounts = parse_mounts(site.mounts)
    job = Job(resolution, site, name, words, None, None, shape, image, variables, mounts, network)
    job.problems.extend(environment.problems(variables, site))
    for problem in lacks:
        (job.warn if problem.is_warning else job.refuse)("--image", problem.message)
    _check_network(job, kubernetes)
    if site.nsys and not cfg.profiling.use_nsys_profiler:
        job.warn("--nsys", "--nsys has no effect unless profiling is enabled with -en.")
    if site.branch and not site.clone:
        raise ConfigError("--branch requires --clone URL.", ["--branch"])
    return job


def _check_network(job: Job, kubernetes: bool) -> None:
    model, shape = job.cfg.model, job.shape
    if job.cfg.target.proxy == "local" or not shape.leaves_nvlink:
        return
    for message in clouds.network_warnings(job.site, job.network, job.cfg.target.gpu, kubernetes=kubernetes):
        job.warn("--cloud", message)
    deep_ep = model.moe_token_dispatcher_type == "flex" and model.moe_flex_dispatcher_backend != "ncclep"
    if deep_ep and not job.network.verbs and model.expert_model_parallel_size > shape.rack_nodes * shape.gpus_per_node:
        job.warn(
            "--cloud",
            "Expert-parallel groups span more than one NVLink domain, so DeepEP and HybridEP require InfiniBand or "
            f"RoCE, but {job.cfg.target.gpu} on {job.site.cloud} has neither. Lower -ep, or add "
            "model.moe_flex_dispatcher_backend=null.",
        )


def _parse(words: object) -> argparse.Namespace:
    parser = Parser(add_help=False)
    add_flags(parser)
    parser.add_argument("--out")
    parser.add_argument("--save_config_filepath")
    return parse_command_line(parser, words)


def _without(words: list[str], flag: str) -> list[str]:
    """Less a flag and its value."""
    return [
        word
        for before, word in zip(["", *words], words, strict=False)
        if flag not in (before, word) and not word.startswith(f"{flag}=")
    ]


def _less(words: list[str], word: str) -> list[str]:
    index = words.index(word)
    return words[:index] + words[index + 1 :]


def _recipe_file(spec: str | None) -> RecipeFile | None:
    if spec is not None and catalog.is_saved_config(spec):
        return RecipeFile("recipe.yaml", to_yaml(catalog.load_recipe(spec)))
    if spec is None or ".py:" not in spec:
        return None
    path, _, function = spec.rpartition(":")
    text = os.fsdecode(Path(path).read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "recipe.py")).write_bytes(os.fsencode(text))
        try:
            travels = catalog.load_recipe(f"{copy}:{function}") == catalog.load_recipe(spec)
        except (OSError, ImportError, ConfigError):
            travels = False
    if not travels:
        raise ConfigError(
            f"{path} does not produce the same config without the files around it, and only this file is copied into "
            f"the job. Save the config with `run_script.py --recipe {spec} --dryrun > recipe.yaml`, and launch "
            "recipe.yaml.",
            ["--recipe"],
        )
    return RecipeFile("recipe.py", text, function)


def _default_name(cfg: ConfigContainer) -> str:
    """The recipe's, with the number of GPUs that it now has, as a name that Kubernetes takes."""
    recipe = re.sub(r"_pretrain_\d+gpu", f"_{cfg.target.num_gpus}gpu", cfg.target.recipe or "")
    name = re.sub(r"[^a-z0-9]+", "-", recipe.lower()).strip("-")
    name = name if name[:1].isalpha() else f"run-{name}".rstrip("-")
    if len(name) > _NAME_LENGTH:
        name = f"{name[: _NAME_LENGTH - 5].rstrip('-')}-{hashlib.sha256(name.encode()).hexdigest()[:4]}"
    return name


def _inputs(resolution: Resolution) -> Iterator[tuple[str, str]]:
    """The files that the run reads. A Hugging Face id is no file."""
    cfg = resolution.config
    yield from (("The data", path) for path in cfg.dataset.paths)
    if cfg.checkpoint.load:
        yield "--load_dir", cfg.checkpoint.load
    for flag, source in (
        ("--pretrained_checkpoint", cfg.checkpoint.pretrained_checkpoint),
        ("--hf-model", resolution.hf_model),
    ):
        if source and (source.startswith(("/", ".")) or os.path.lexists(source)):
            yield flag, source
