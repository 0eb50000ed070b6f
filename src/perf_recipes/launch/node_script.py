"""The script that each node runs, under every launcher: it gathers the software, then starts torchrun."""

import re

from perf_recipes.config.container import ENV_PREFIX
from perf_recipes.launch import nsys, software
from perf_recipes.launch.clouds import Network
from perf_recipes.launch.job import Job, RecipeFile
from perf_recipes.launch.shell import failing, here_document, quote, wrapped
from perf_recipes.launch.site import Site
from perf_recipes.runtime.machine import EXPECTED_GPUS

STARTED = "PERF_RECIPES_STARTED"
"""The variable that tells a driver when its job began, in seconds since 1970."""
NOTE_START = f"export {STARTED}=$(date +%s)"

_START = """\
# The host's TMPDIR may not be in the container.
[ -d "${TMPDIR:-/tmp}" ] && [ -w "${TMPDIR:-/tmp}" ] || unset TMPDIR
work=$(mktemp -d)
mkdir "$work/lib"
# Another node may still be pulling its image.
export PET_RDZV_CONF=${PET_RDZV_CONF:-timeout=3600}"""


def node_script(job: Job, *, python: str, sources: software.Sources, out: str) -> str:
    """torchrun reads the job's shape and its rendezvous from `PET_*`.

    Args:
        job: What to run.
        python: The interpreter, unless the site names one.
        sources: Where the launcher has put the software.
        out: The run folder unless `--out` is given, as a shell word.
    """
    site, cfg = job.site, job.cfg
    lines = [f"python={quote(site.python or python)}", _START, *site_lines(site, job.network)]
    typed = [key.removeprefix(ENV_PREFIX) for key in job.resolution.typed if key.startswith(ENV_PREFIX)]
    if unset := [name for name in typed if name not in cfg.env_vars]:
        lines.append(f"unset {' '.join(map(quote, unset))}")
    if cfg.target.backend == "nvidia":
        lines.append(f"export {EXPECTED_GPUS}={job.shape.gpus_per_node}")
    lines += [*software.gathering(job, sources), ""]

    escaped = str if job.driver else _for_torchrun
    words = [quote(escaped(word)) for word in job.words]
    if other := job.program:
        start = f"perf_recipes.cli.torchrun --module -- {other.module}" if other.ranks else other.module
        return "\n".join([*lines, f'exec "$python" -u -m {start} \\', f"  {wrapped(words)}"]) + "\n"
    if file := job.recipe_file:
        lines += [_writing(file), ""]
        words.insert(0, f'--recipe="$work/{file.name}"' + (quote(f":{file.function}") if file.function else ""))
    words.append(f"--out={quote(escaped(job.out)) if job.out else out}")
    if driver := job.driver:
        words = [*map(quote, driver.words), *words]
        return "\n".join([*lines, f'exec "$python" -u -m {driver.module} \\', f"  {wrapped(words)}"]) + "\n"
    program = f"{sources.clone}/scripts/performance/run_script.py" if site.clone else "perf_recipes.cli.run_script"
    entry = f"-- {program}" if site.clone else f"--module -- {program}"
    if cfg.profiling.use_nsys_profiler:
        lines += [nsys.wrapper(job, quote(job.out) if job.out else out), ""]
        entry = f'--no-python -- bash {nsys.WRAPPER} "$python" -u {"" if site.clone else "-m "}{program}'
    lines += [f'exec "$python" -m perf_recipes.cli.torchrun {entry} \\', f"  {wrapped(words)}"]
    return "\n".join(lines) + "\n"


def site_lines(site: Site, network: Network) -> list[str]:
    """The cloud's and the site's own shell code. It was not written for `set -eu`, and `--env` wins over it."""
    lines = []
    if network.libraries:
        lines.append(f'export LD_LIBRARY_PATH={network.libraries}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"')
    steps = []
    for path in filter(None, (network.source, site.source)):
        message = (
            f"{path} cannot be sourced: the file is missing or unreadable on this node. Check --source, --cloud and "
            "--mount."
        )
        file = quote(path if "/" in path else f"./{path}")
        steps += [f"[ -r {file} ] || {failing(message)}", f". {file}"]
    for command in site.setup:
        steps.append(f"eval {quote(command)} || {failing('A --setup command failed.')}")
    if steps:
        lines += ["set +eu", *steps, "set -eu", *(f"export {name}={quote(value)}" for name, value in site.env.items())]
    return lines


def _writing(file: RecipeFile) -> str:
    if file.text.endswith("\n") and file.text.replace("\n", "").isprintable():
        return f'cat > "$work/{file.name}" {here_document(file.text, "END_OF_RECIPE")}'
    lines = [quote(line) for line in file.text.splitlines(keepends=True)]
    return wrapped(["printf %s", *lines, f'> "$work/{file.name}"'])


def _for_torchrun(word: str) -> str:
    """torchrun puts the rank in place of `${local_rank}` in an argument, and halves `$$`."""
    return re.sub(r"\$(?=\$|\{?local_rank)", "$$", word)
