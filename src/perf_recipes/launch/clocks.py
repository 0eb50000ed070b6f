"""The GPUs' boost and clocks, set on each node of a Slurm job and put back when it ends."""

from perf_recipes.errors import ConfigError
from perf_recipes.launch.shell import failing, quote
from perf_recipes.launch.site import Site, whole_number

_ON_EACH = "srun --ntasks-per-node=1 --overlap bash -c"


def clock_lines(site: Site) -> list[str]:
    """Lines of a batch script. A job that cannot set them ends, since its speed would not be the one asked for."""
    changes = {"boost-slider --vboost 1": "boost-slider --vboost 0"} if site.vboost else {}
    if site.gpu_clock:
        changes[f"-lgc {_megahertz(site.gpu_clock, '--gpu-clock')}"] = "-rgc"
    if site.memory_clock not in (None, "-1"):  # Megatron-Bridge's way to say no
        rate = _megahertz(str(site.memory_clock), "--memory-clock")
        changes[f"-lmc {rate},{rate}"] = "-rmc"
    if not changes:
        return []
    setting, resetting = ([f"sudo -n nvidia-smi {words}" for words in side] for side in (changes, changes.values()))
    message = "Could not set the GPU clocks or vboost. This requires passwordless sudo for nvidia-smi."
    return [
        f"reset_clocks() {{ {_ON_EACH} {quote('; '.join(resetting))}; }}",
        "trap reset_clocks EXIT",
        f"{_ON_EACH} {quote(' && '.join(setting))} ||",
        f"  {failing(message)}",
    ]


def _megahertz(text: str, flag: str) -> int:
    if not (rate := whole_number(text, flag)):
        raise ConfigError(f"{flag} must be above 0 MHz. Omit {flag} to leave the clock unlocked.", [flag])
    return rate
