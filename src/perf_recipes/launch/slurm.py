"""A Slurm script: one task on each node runs torchrun, in a pyxis container or on the node itself."""

import os
import platform
import re
import sys
from pathlib import Path

from perf_recipes.errors import ConfigError
from perf_recipes.launch import package, sbatch, software, staging
from perf_recipes.launch.clocks import clock_lines
from perf_recipes.launch.environment import NAME
from perf_recipes.launch.job import Job, Work, prepare
from perf_recipes.launch.mounts import Mount, holder
from perf_recipes.launch.node_script import NOTE_START, node_script
from perf_recipes.launch.placement import sufficient_seconds
from perf_recipes.launch.result import Launch
from perf_recipes.launch.shell import here_document, quote, wrapped
from perf_recipes.launch.site import SLURM, Site

_USUAL_LIMIT = 4 * 3600  # for a run that requeues itself, and so need not fit in one job
_LONGEST_NOTICE = 65535
_PACKAGE = "/perf-recipes/perf_recipes"
_COPY = "PERF_RECIPES_COPY"

_RENDEZVOUS = """\
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export PET_MASTER_ADDR=${MASTER_ADDR:-$(sinfo --all --noheader --Node --nodes="$first" --format=%o | sed -n 1p)}
export PET_MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"""

_TASK = """\
# srun kills all tasks when one fails and reports the highest exit status, so the first task to fail records its own.
record=$PWD/.status-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
task='trap : USR1 TERM; bash -c "$1"; status=$?
[ $status = 0 ] || (set -C; echo $status > "$2") 2>/dev/null; exit $status'"""

_WAIT = """\
step=$! cancelled=
trap 'cancelled=yes' TERM
while wait $step; status=$?; kill -0 $step 2>/dev/null; do :; done
wait $step; status=$?
if [ -s "$record" ]; then status=$(cat "$record"); fi
rm -f "$record\""""

_REQUEUE = """\
if [ "$status" = 75 ] && [ -z "$cancelled" ]; then
  echo "The run saved a checkpoint and stopped early. Job $SLURM_JOB_ID is requeued to resume it."
  scontrol requeue "$SLURM_JOB_ID"
fi"""


def slurm_script(words: Work, site: Site) -> Launch:
    """A script for `sbatch`. Relative paths are from the folder in which it is submitted."""
    job = prepare(words, site, container=not site.no_container, kubernetes=False)
    header, secrets = _header(job), _secrets(site)
    srun = ["srun", "--kill-on-bad-exit=1", "--cpu-bind=none", "--export=ALL"]
    before = [f': "${{{name}:?export this variable before running sbatch}}"' for name in secrets]
    before += [NOTE_START] * bool(job.driver)
    plan = _staging(job)
    if plan.this_copy:
        copy = f"{sbatch.stage_folder(site)}/{package.config_map_name()}/perf_recipes"
        before += [f"export {_COPY}={copy}", f'[ -d "${_COPY}" ] || {_COPY}={quote(str(package.FOLDER))}']
    if job.image:
        made, options = _container(job, secrets)
        before, srun = [*before, *made, *sbatch.image_lines(job.image, site, plan.arch)], srun + options
    before += clock_lines(site)
    srun += [sbatch.option_word(*sbatch.long_option(text, "--srun")) for text in site.srun]
    parts = [
        "\n".join([*header, "", f"# {job.summary}", "set -uo pipefail", *before]),
        f"{_RENDEZVOUS}\nexport PET_NNODES={job.shape.nodes} PET_NPROC_PER_NODE={job.shape.gpus_per_node}",
        f"# What each node runs.\nIFS= read -r -d '' node {here_document(_node(job), 'END_OF_NODE')}",
        _TASK,
        wrapped([*srun, 'bash -c "$task" task "$node" "$record" &']),
        *(["# Slurm's signal comes to this shell, and srun passes it to the ranks."] if job.resumes else []),
    ]
    ending = ["trap 'kill -USR1 $step' USR1", _WAIT, _REQUEUE] if job.resumes else [_WAIT]
    text = "\n\n".join(parts) + "\n" + "\n".join([*ending, 'exit "$status"\n'])
    out = job.out.replace("%", "%%") if job.out else _folder_stem(job).replace("%", "%%") + "-%j"
    return Launch(SLURM, job.name, text, job.conclude(), job.resolution, staging=plan, out=out, image=job.image)


def _staging(job: Job) -> staging.Staging:
    site, target = job.site, job.cfg.target
    arch = staging.arch_of(site, None if target.proxy == "local" else target.gpu)
    if site.no_container and not site.python and arch != platform.machine():
        job.warn(
            "--python",
            f"This Python is for {platform.machine()}, and {target.gpu} nodes are {arch}. Set --python to the nodes' "
            "Python, or correct --arch.",
        )
    return staging.Staging(
        site.stage or staging.DEFAULT_FOLDER,
        arch,
        image=sbatch.registry_name(job.image) if job.image else None,
        python=None if job.image else site.python or sys.executable,
        libraries=site.package != "installed",
        this_copy=site.package is None,
        package=site.package if software.is_url(site.package or "") else None,
        clone=software.clone_command(site) if site.clone else (),
        git_variables=software.git_variables(site),
    )


def _folder_stem(job: Job) -> str:
    return f"{(job.site.log_dir or 'runs').rstrip('/')}/{job.name}"


def _header(job: Job) -> list[str]:
    site, shape, enough = job.site, job.shape, job.driver.seconds if job.driver else sufficient_seconds(job.cfg)
    seconds = job.limit(min(enough, _USUAL_LIMIT) if job.resumes else enough, requeues=job.resumes)
    more: dict[str, str | None] = {"open-mode": "append"}
    if job.resumes:
        notice = job.save_seconds if site.save_time else min(job.save_seconds, seconds // 4)
        if notice >= min(seconds, _LONGEST_NOTICE):
            raise ConfigError(
                f"--save-time {site.save_time} leaves no time to train, or exceeds the longest signal notice that "
                "Slurm allows. Lower --save-time.",
                ["--save-time"],
            )
        more |= {"requeue": None, "signal": f"B:USR1@{notice}"}
    segment = sbatch.segment_of(site, shape.segment)
    if shape.links_nodes and not (segment and shape.keeps_groups(segment)) and shape.group > shape.gpus_per_node:
        fix = f" --segment {shape.segment} keeps each group in one rack." if shape.segment else ""
        if site.segment is None and shape.segment:
            fix = (
                f" --segment (Slurm 24.05 or newer) is not in use, so set --nodelist with {shape.segment} nodes from "
                "each rack."
            )
        job.warn("--segment", f"Groups of {shape.group} ranks require NVLink, but may be split across racks.{fix}")
    elif shape.links_nodes and segment and segment > shape.rack_nodes:
        job.refuse("--segment", f"--segment {segment} exceeds the {shape.rack_nodes} nodes of a rack. Lower --segment.")
    return sbatch.header(
        site,
        name=job.name,
        nodes=shape.nodes,
        tasks_per_node=1,
        gpus_per_node=shape.gpus_per_node,
        seconds=seconds,
        segment=segment,
        more=more,
    )


def _secrets(site: Site) -> list[str]:
    """A site file may serve Kubernetes too, so what follows a name is passed over."""
    found = [re.fullmatch(rf"({NAME})(=[a-z0-9.-]+:[\w.-]+)?", text) for text in site.secrets]
    if not all(found):
        raise ConfigError(
            "On Slurm, --secret takes only a variable's name. Export its value before sbatch.", ["--secret"]
        )
    return [match[1] for match in found if match]


def _container(job: Job, secrets: list[str]) -> tuple[list[str], list[str]]:
    """Commands that make the folders to be mounted, and options for `srun`."""
    here, mounts, made = Path.cwd(), list(job.mounts), []
    if sbatch.NOT_IN_MOUNTS.search(str(here)):
        job.warn("--mount", f"pyxis cannot mount {str(here)!r}. Submit from a directory with no space, comma or colon.")
    for folder in filter(None, (job.out or job.site.log_dir, job.cfg.checkpoint.save, job.site.stage)):
        if not os.path.normpath(folder).startswith(("/", "..")):
            continue
        folder = os.path.normpath(here / folder)
        if (mount := holder(folder, mounts)) is None:
            plain = next(path for path in (Path(folder), *Path(folder).parents) if _can_mount(path) or not path.name)
            place = str(plain) if plain.name else folder  # which is then refused
            mounts.append(Mount(place, place))
            made.append(f"mkdir -p {quote(str(plain))}")
        elif mount.read_only and folder != job.site.stage:
            job.refuse(
                "--mount", f"The run writes to {folder!r}, which is mounted read-only. Choose another directory."
            )
    if job.site.package is None and not _can_mount(package.FOLDER):
        raise ConfigError(
            f"pyxis cannot mount this installation of perf-recipes at {str(package.FOLDER)!r}. Use --package.",
            ["--package"],
        )
    # A file to source that is not here may be in the image. Path.is_file raises where a folder cannot be read.
    source = job.site.source if os.path.isfile(job.site.source or "") else None  # noqa: PTH113
    for path in (job.site.package, source):
        if path and path.startswith("/") and not holder(path, mounts):
            mounts.append(Mount(path, path, read_only=True))
    job.warn_of_unmounted_paths([*mounts, Mount(str(here), str(here))], relative_too=False)
    others = "," + quote(",".join(map(sbatch.mount_entry, mounts))) if mounts else ""
    others += f',"${_COPY}":{_PACKAGE}:ro' if job.site.package is None else ""
    ours = [f'--container-mounts="$PWD:$PWD"{others}', '--container-workdir="$PWD"']
    return made, sbatch.container_options([], secrets) + ours


def _can_mount(path: Path) -> bool:
    return not sbatch.NOT_IN_MOUNTS.search(str(path))


def _node(job: Job) -> str:
    exports = [f"export {name}={quote(value)}" for name, value in job.variables.items()]
    sources = software.Sources(
        this_copy=f'ln -s {_PACKAGE if job.image else f'"${_COPY}"'} "$work/lib/perf_recipes"',
        if_absent="Submit from a directory that the nodes share, or use --stage or --package.",
        stage=sbatch.stage_folder(job.site),
        fills_stage=True,
    )
    out = f'{quote(_folder_stem(job))}-"$SLURM_JOB_ID"'
    script = node_script(job, python="python" if job.image else sys.executable, sources=sources, out=out)
    return "\n".join(["set -euo pipefail", "export PET_NODE_RANK=$SLURM_NODEID", *exports, "", script])
