"""The variables that a job is given."""

import re
from collections.abc import Iterator

from perf_recipes.checks import Problem
from perf_recipes.config import ConfigContainer
from perf_recipes.config.racks import full_rack
from perf_recipes.credentials import holds_secret
from perf_recipes.launch.clouds import Network
from perf_recipes.launch.site import Site

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_OURS = re.compile(
    r"PET_(NNODES|NPROC_PER_NODE|NODE_RANK|MASTER_ADDR|MASTER_PORT)|RANK|LOCAL_RANK|WORLD_SIZE|python|work|libraries"
)
# UCX's memory hooks and signal handlers clash with CUDA's and torch's in NeMo images.
_CONTAINER = {
    "TOKENIZERS_PARALLELISM": "False",
    "UCX_MEM_MMAP_HOOK_MODE": "none",
    "UCX_MEM_CUDA_HOOK_MODE": "none",
    "UCX_MEM_MALLOC_HOOKS": "n",
    "UCX_ERROR_SIGNALS": "",
}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1"}
# On these systems a GPU reaches its network card through the CPU.
_RACK = {"NCCL_NET_GDR_LEVEL": "PHB", "NCCL_NET_GDR_C2C": "1"}


def job_variables(cfg: ConfigContainer, site: Site, network: Network, *, container: bool) -> dict[str, str]:
    """The recipe's are written out, since a rank would otherwise defer to an image's or a controller's own values."""
    defaults = (_RACK if full_rack(cfg) > 1 else {}) | (_CONTAINER if container else {})
    defaults |= network.variables | (_OFFLINE if site.offline else {})
    return defaults | {name: str(value) for name, value in cfg.env_vars.items()} | site.env


def problems(variables: dict[str, str], site: Site) -> Iterator[Problem]:
    """No message repeats what may be a secret."""
    for name, value in variables.items():
        if not re.fullmatch(NAME, name):
            yield Problem(
                ("--env",), f"{name!r} is not a valid environment variable name. Use letters, digits and underscores."
            )
        elif _OURS.fullmatch(name):
            yield Problem(("--env",), f"{name} is set by the launcher and cannot be overridden. Remove it from --env.")
        elif holds_secret(name, value):
            yield Problem(
                ("--env",),
                f"{name} looks like a secret, and would be stored in the job in plain text. Pass it with --secret "
                "instead.",
            )
    for name, value in re.findall(rf"({NAME})=(\S*)", " ".join(site.setup)):
        if not value.lstrip("\"'").startswith("$") and holds_secret(name, value):
            yield Problem(
                ("--setup",), f"--setup sets {name}, which looks like a secret. Pass it with --secret instead."
            )
    for flag, url in (("--package", site.package), ("--clone", site.clone)):
        if holds_secret("", url):
            message = (
                f"The URL of {flag} contains credentials, which would be stored in the job in plain text. Use "
                "--secret GIT_TOKEN instead."
            )
            yield Problem((flag,), message)
