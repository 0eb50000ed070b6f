"""The commands by which a node gets this package and Megatron-Core, ahead of its own and leaving those as they are."""

import re
from dataclasses import dataclass

from perf_recipes.config.optimizers import uses_muon
from perf_recipes.errors import ConfigError
from perf_recipes.launch import staging
from perf_recipes.launch.job import Job
from perf_recipes.launch.shell import failing, quote, wrapped
from perf_recipes.launch.site import Site
from perf_recipes.resolve.needs import EMERGING_OPTIMIZERS
from perf_recipes.runtime.preflight import MEGATRON

_SERIES = MEGATRON.rpartition(".")[0]
_HAS_MUON = 'import emerging_optimizers as e; assert e.__version__ >= "0.3"'
_HAS_MEGATRON = f'from importlib.metadata import version; assert version("megatron-core").startswith("{_SERIES}.")'
_PIP = '"$python" -m pip install --quiet --target "$work/lib"'
_HELPER = '!f() { echo username=git; echo "password=$GIT_TOKEN"; }; f'
_FETCHED = f'"${{{staging.FETCHED}:-/nonexistent}}"'
_OWN_CLONE = '"$work/clone"'


@dataclass(frozen=True, slots=True)
class Sources:
    """Where a launcher has put things. Paths are shell words.

    Attributes:
        this_copy: Commands that put this copy of the package in `$work/lib`.
        if_absent: What to tell the user if the package is not there after all.
        stage: The stage folder, if there is one.
        fills_stage: Whether the first node may fetch into that folder what it lacks.
        clone: Where `--clone`'s repository is; by default the script puts it there.
    """

    this_copy: str
    if_absent: str
    stage: str | None = None
    fills_stage: bool = False
    clone: str = _OWN_CLONE


def gathering(job: Job, sources: Sources) -> list[str]:
    """After these lines `$python` imports the package, or the script has ended with a sentence."""
    site, lines = job.site, []
    if site.clone and sources.clone == _OWN_CLONE:
        cloning = wrapped([*map(quote, clone_command(site)), _OWN_CLONE])
        lines.append(f"if [ -d {_FETCHED}/clone ]; then ln -s {_FETCHED}/clone {_OWN_CLONE}; else\n  {cloning}\nfi")
    if site.package != "installed":
        # A clone that holds the whole package is run whole.
        path = f'{sources.clone}/src:"$work/lib"' if site.clone and site.package is None else '"$work/lib"'
        lines += [
            "",
            "# perf-recipes and its Megatron-Core go first on PYTHONPATH; installed packages are not modified.",
        ]
        if sources.stage:
            lines += _staged(job, sources.stage, sources.fills_stage)
            path += ':"$libraries"'
        lines += [f'export PYTHONPATH={path}"${{PYTHONPATH:+:$PYTHONPATH}}"', _package(site, sources)]
        lines += [] if sources.stage else _from_the_index(job)
    message = f"perf_recipes cannot be imported. {sources.if_absent}"
    return [*lines, "\"$python\" -c 'import perf_recipes' ||", f"  {failing(message)}"]


def clone_command(site: Site) -> list[str]:
    """Less its last word, the folder."""
    branch = [f"--branch={site.branch}"] if site.branch else []
    helper = ["-c", f"credential.helper={_HELPER}"] if git_variables(site) else []
    return ["git", *helper, "clone", "--quiet", "--depth=1", *branch, "--", str(site.clone)]


def git_variables(site: Site) -> dict[str, str]:
    """Those under which the git that pip starts takes `GIT_TOKEN` for its password."""
    has_token = any(secret.partition("=")[0] == "GIT_TOKEN" for secret in site.secrets)
    variables = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "credential.helper", "GIT_CONFIG_VALUE_0": _HELPER}
    return variables if has_token else {}


def is_url(source: str) -> bool:
    """Whether a `--package` is on the network."""
    return bool(re.match(r"(git\+\w+|https?)://", source))


def _package(site: Site, sources: Sources) -> str:
    if (source := site.package) is None:
        return sources.this_copy
    if is_url(source) or source.endswith((".whl", ".tar.gz")):
        helper = "".join(f"{name}={quote(value)} " for name, value in git_variables(site).items())
        pip = f"{helper}{_PIP} --no-deps -- {quote(source)}"
        return f'if [ -d {_FETCHED}/lib ]; then cp -r {_FETCHED}/lib/. "$work/lib"; else\n  {pip}\nfi'
    if source.startswith(("/", ".")):
        return f'cp -r {quote(source)}/src/perf_recipes "$work/lib"'
    raise ConfigError(
        f"--package {source!r} is not a wheel, the absolute path of a checkout, a git+https URL or 'installed'. "
        "perf-recipes is not on PyPI, so installing by name could fetch an unrelated package.",
        ["--package"],
    )


def _staged(job: Job, stage: str, fills: bool) -> list[str]:
    """The node names its own Python and processor, so a wrong guess of them at staging costs only a fetch."""
    wanted = [quote(name + versions) for name, versions in staging.REQUIREMENTS.items()]
    advice = (
        "Run `perf-recipes launch stage` with the job's flags on a host where pip works; add --arch if that host's "
        "CPU architecture differs"
    )
    complaint = f'echo "error: $libraries is missing." {quote(f"{advice}.")} >&2; exit 2'
    probe = "; ".join([_HAS_MEGATRON, "import hydra, pynvml, xopen", *[_HAS_MUON] * uses_muon(job.cfg)])
    lines = [
        f'libraries={stage}/{staging.LIBRARIES}-$("$python" -c {quote(staging.PLATFORM)})',
        f'if [ ! -d "$libraries" ] && ! "$python" -c {quote(probe)} 2>/dev/null; then',
    ]
    if not fills:
        return [*lines, f"  {complaint}", "fi"]
    pip = wrapped(['"$python" -m pip install --quiet --retries 1 --no-deps --target "$new"', *wanted], "      ")
    return [
        *lines,
        '  if [ "$SLURM_NODEID" = 0 ]; then  # Nothing was staged, so node 0 installs for all nodes.',
        '    new=$libraries.$SLURM_JOB_ID; mkdir -p "$new"',
        f"    {pip} ||",
        f'      {{ rm -rf "$new"; {complaint}; }}',
        '    mv -T "$new" "$libraries" 2>/dev/null || rm -rf "$new"',
        "  fi",
        '  for _ in {1..300}; do [ ! -d "$libraries" ] || break; sleep 2; done',
        "fi",
    ]


def _from_the_index(job: Job) -> list[str]:
    lines = [
        f'"$python" -c {quote(_HAS_MEGATRON)} 2>/dev/null ||',
        f"  {_PIP} --no-deps megatron-core=={MEGATRON}",
        "\"$python\" -c 'import hydra' 2>/dev/null ||",
        f"  {_PIP} {quote('hydra-core' + staging.REQUIREMENTS['hydra-core'])}",
        "\"$python\" -c 'import pynvml' 2>/dev/null ||",
        f"  {_PIP} nvidia-ml-py",
    ]
    if uses_muon(job.cfg):
        wanted = " ".join(quote(name + staging.REQUIREMENTS[name]) for name in (EMERGING_OPTIMIZERS, "absl-py"))
        lines += [f'"$python" -c {quote(_HAS_MUON)} 2>/dev/null ||', f"  {_PIP} --no-deps {wanted}"]
    if job.recipe_file or job.cfg.dataset.kind == "text":
        lines += ["\"$python\" -c 'import xopen' 2>/dev/null ||", f"  {_PIP} xopen"]
    return lines
