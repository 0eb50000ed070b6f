"""Reading what a launcher wrote, and running it in a real shell as far as the start of torchrun."""

import contextlib
import io
import os
import re
import shlex
import subprocess
from pathlib import Path
from string import Template

import yaml

from perf_recipes.cli import main

LOCAL = "llama3_8b_pretrain_8gpu_gb300_bf16 --proxy local"
# Every command but torchrun's succeeds, unless it matches $FAILING.
_PYTHON = r"""#!/bin/bash
if [ "$2" != perf_recipes.cli.torchrun ]; then echo "$*" >> "$SEEN/calls"; [[ $* != $FAILING ]]; exit; fi
printf '%s\0' "$@" > "$SEEN/words"; env -0 > "$SEEN/env"
for word; do case $word in --recipe=*) file=${word#*=}; cp "${file%:*}" "$SEEN/recipe";; esac; done
cp -rL "$(tr : '\n' <<< "$PYTHONPATH" | grep /lib$ | head -1)"/perf_recipes/errors.py "$SEEN" 2>/dev/null || true
"""
_SRUN = r"""#!/bin/bash
while [ "$1" != bash ]; do printf '%s\0' "$1"; shift; done > "$SEEN/options"
SLURM_NODEID=0 exec "$@"
"""


def command(line, *more):
    """The status, output and errors of `perf-recipes launch LINE MORE...`."""
    out, errors = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        status = main(["launch", *shlex.split(line), *map(str, more)])
    out.flush()
    return status, out.buffer.getvalue().decode(), errors.getvalue()


def written(line, *more):
    status, text, errors = command(line, *more)
    assert status == 0, errors
    return text


def by_kind(documents):
    return {item["kind"]: item for item in (yaml.safe_load_all(documents) if isinstance(documents, str) else documents)}


def pod_template(kinds):
    return kinds["TrainingRuntime"]["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]


def as_the_kubelet_expands(text):
    """`$$` is `$`, and here every `$(NAME)` is taken to be defined."""
    return re.sub(r"\$\$|\$\([^)]*\)", lambda found: "$" if found[0] == "$$" else "EXPANDED", text)


def script_and_variables(kinds):
    if "WorkloadRun" in kinds:
        spec = kinds["WorkloadRun"]["spec"]
        script, env = spec["config"]["inline"]["train.sh"], spec["env"]
    else:
        script, env = kinds["ConfigMap"]["data"]["train.sh"], pod_template(kinds)["spec"]["containers"][0]["env"]
    return script, {item["name"]: as_the_kubelet_expands(item.get("value", "")) for item in env}


class Recorder:
    """A folder of stand-ins for Python and Slurm's commands, which write down what they were given."""

    def __init__(self, folder: Path):
        self.folder, self.python = folder, folder / "python"
        programs = {"python": _PYTHON, "srun": _SRUN, "scontrol": "#!/bin/sh\necho n1", "sinfo": "#!/bin/sh\necho a1"}
        for name, text in programs.items():
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)
        self.env = {"SEEN": str(folder), "TMPDIR": str(folder), "FAILING": ""}

    def program(self, name, script):
        (self.folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (self.folder / name).chmod(0o755)

    def run(self, script, env=None):
        for name in ("calls", "words", "errors.py"):
            (self.folder / name).unlink(missing_ok=True)
        (self.folder / "job.sh").write_bytes(script.encode())
        slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "PATH": f"{self.folder}:/usr/bin:/bin"}
        env = slurm | self.env | (env or {})
        return subprocess.run(["bash", "job.sh"], cwd=self.folder, env=env, capture_output=True, errors="replace")

    def launch(self, launcher, line, *more, env=None):
        text = written(f"{launcher} {line}", "--python", self.python, *more)
        script, variables = (text, {}) if launcher == "slurm" else script_and_variables(by_kind(text))
        done = self.run(script, variables | (env or {}))
        assert done.returncode == 0, done.stderr
        return text

    def seen(self, name):
        return os.fsdecode((self.folder / name).read_bytes()).split("\0")[:-1]

    @property
    def words(self):
        """A rank's arguments. torchrun treats each as a template (torch.distributed.elastic.utils.api.macros)."""
        words = self.seen("words")
        return [Template(word).safe_substitute(local_rank="3") for word in words[words.index("--") + 2 :]]

    @property
    def variables(self):
        return dict(item.split("=", 1) for item in self.seen("env"))

    @property
    def calls(self):
        return (self.folder / "calls").read_text().splitlines()
