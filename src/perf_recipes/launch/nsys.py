"""Nsight Systems around the ranks that are profiled."""

from perf_recipes.launch.job import Job
from perf_recipes.launch.sbatch import long_option, option_word
from perf_recipes.launch.shell import failing, here_document, wrapped
from perf_recipes.runtime.watching.profilers import PROFILES

WRAPPER = '"$work/profiled.sh"'
_DEFAULTS: dict[str, str | None] = {
    "sample": "none",
    "trace": "cuda,nvtx",
    "capture-range": "cudaProfilerApi",
    "capture-range-end": "stop",
    "cuda-graph-trace": "node",
    "force-overwrite": "true",
}
_METRICS = "gpu-metrics-devices"


def wrapper(job: Job, out: str) -> str:
    """Commands that write `WRAPPER`, which takes a rank's command line. `out` is the run folder, as a shell word."""
    options = _DEFAULTS | dict(long_option(text, "--nsys") for text in job.site.nsys)
    words = [] if "output" in options else ['--output="$PERF_RECIPES_PROFILES/rank$RANK"']
    for key, value in options.items():
        is_own_gpu = (key, value) == (_METRICS, "own")  # Two profilers cannot sample one GPU.
        words.append(f'--{key}="$LOCAL_RANK"' if is_own_gpu else option_word(key, value))
    ranks = "|".join(map(str, job.cfg.profiling.profile_ranks)) or "none"
    script = f"""\
case $RANK in {ranks}) ;; *) exec "$@";; esac
mkdir -p -- "$PERF_RECIPES_PROFILES"
exec nsys profile {wrapped(words)} "$@"
"""
    return f"""\
command -v nsys >/dev/null || {failing("-en requires nsys on the node. Use an image that has it, or remove -en.")}
export PERF_RECIPES_PROFILES={out}/{PROFILES}
cat > {WRAPPER} {here_document(script, "END_OF_WRAPPER")}"""
