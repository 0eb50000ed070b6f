"""The script that each node runs, under every launcher: it gathers the software, then starts torchrun."""

import re

from perf_recipes.config.container import ENV_PREFIX
from perf_recipes.errors import ConfigError
from perf_recipes.launch.job import Job, RecipeFile
from perf_recipes.launch.shell import here_document, quote, wrapped
from perf_recipes.launch.site import Site
from perf_recipes.runtime.preflight import MEGATRON

_SERIES = MEGATRON.rpartition(".")[0]
_HAS_MEGATRON = f'from importlib.metadata import version; assert version("megatron-core").startswith("{_SERIES}.")'
_PIP = '"$python" -m pip install --quiet --target "$work/lib"'
_HELPER = '!f() { echo username=git; echo "password=$GIT_TOKEN"; }; f'


def node_script(job: Job, *, python: str, this_copy: str, if_absent: str, out: str, clone: str | None = None) -> str:
    """torchrun reads the job's shape and its rendezvous from `PET_*`.

    Args:
        job: What to run.
        python: The interpreter, unless the site names one.
        this_copy: Commands that put this copy of the package in `$work/lib`.
        if_absent: What to tell the user if the package is not there after all.
        out: The run folder unless `--out` is given, as a shell word.
        clone: Where `--clone`'s repository already is; by default the script clones it.
    """
    site, cfg = job.site, job.cfg
    lines = [f"python={quote(site.python or python)}", "work=$(mktemp -d)", 'mkdir "$work/lib"']
    typed = [key.removeprefix(ENV_PREFIX) for key in job.resolution.typed if key.startswith(ENV_PREFIX)]
    if unset := [name for name in typed if name not in cfg.env_vars]:
        lines.append(f"unset {' '.join(map(quote, unset))}")
    if site.clone and clone is None:
        lines.append(wrapped([*map(quote, clone_command(site)), '"$work/clone"']))
    clone = clone or '"$work/clone"'
    lines += _software(site, this_copy, clone)
    message = quote(f"error: perf_recipes cannot be imported. {if_absent}")
    lines += ["\"$python\" -c 'import perf_recipes' ||", f"  {{ echo {message} >&2; exit 2; }}", ""]

    entry = f"-- {clone}/scripts/performance/run_script.py" if site.clone else "--module -- perf_recipes.cli.run_script"
    words = [quote(_for_torchrun(word)) for word in job.words]
    if file := job.recipe_file:
        lines += [_writing(file), ""]
        words.insert(0, f'--recipe="$work/{file.name}"' + (quote(f":{file.function}") if file.function else ""))
    words.append(f"--out={quote(_for_torchrun(job.out)) if job.out else out}")
    lines += [f'exec "$python" -m perf_recipes.cli.torchrun {entry} \\', f"  {wrapped(words)}"]
    return "\n".join(lines) + "\n"


def clone_command(site: Site) -> list[str]:
    """Less its last word, the folder."""
    branch = [f"--branch={site.branch}"] if site.branch else []
    return ["git", *_git_options(site), "clone", "--quiet", "--depth=1", *branch, "--", str(site.clone)]


def _git_options(site: Site) -> list[str]:
    has_token = any(secret.partition("=")[0] == "GIT_TOKEN" for secret in site.secrets)
    return ["-c", f"credential.helper={_HELPER}"] if has_token else []


def _software(site: Site, this_copy: str, clone: str) -> list[str]:
    source = site.package
    if source == "installed":
        return []
    # A clone that holds the whole package is run whole.
    path = f'{clone}/src:"$work/lib"' if site.clone and source is None else '"$work/lib"'
    lines = ["", "# This package and its Megatron-Core go ahead of whatever is installed, which is left as it is."]
    lines.append(f'export PYTHONPATH={path}"${{PYTHONPATH:+:$PYTHONPATH}}"')
    if source is None:
        lines.append(this_copy)
    elif re.match(r"(git\+\w+|https?)://", source) or source.endswith((".whl", ".tar.gz")):
        helper = f"GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=credential.helper GIT_CONFIG_VALUE_0={quote(_HELPER)} "
        lines.append(f"{helper if _git_options(site) else ''}{_PIP} --no-deps -- {quote(source)}")
    elif source.startswith(("/", ".")):
        lines.append(f'cp -r {quote(source)}/src/perf_recipes "$work/lib"')
    else:
        raise ConfigError(
            f"--package {source!r} is not a wheel, the full path of a checkout, a git+https URL or 'installed'. "
            "The package is on no index, so a name would fetch someone else's.",
            ["--package"],
        )
    return [
        *lines,
        f'"$python" -c {quote(_HAS_MEGATRON)} 2>/dev/null ||',
        f"  {_PIP} --no-deps megatron-core=={MEGATRON}",
        "\"$python\" -c 'import hydra' 2>/dev/null ||",
        f"  {_PIP} 'hydra-core>=1.3.2,<1.4'",
    ]


def _writing(file: RecipeFile) -> str:
    if file.text.endswith("\n") and file.text.replace("\n", "").isprintable():
        return f'cat > "$work/{file.name}" {here_document(file.text, "END_OF_RECIPE")}'
    lines = [quote(line) for line in file.text.splitlines(keepends=True)]
    return wrapped(["printf %s", *lines, f'> "$work/{file.name}"'])


def _for_torchrun(word: str) -> str:
    """torchrun puts the rank in place of `${local_rank}` in an argument, and halves `$$`."""
    return re.sub(r"\$(?=\$|\{?local_rank)", "$$", word)
