"""The config against the processes that were started, and against their environment."""

from collections.abc import Iterator

from perf_recipes.config.container import ENV_PREFIX
from perf_recipes.config.values import show
from perf_recipes.findings import Problem, Rule
from perf_recipes.resolve import Resolution

WORLD_SIZE = Rule("world-size", "impossible", forceable=False)
WHOLE_NODES = Rule("whole-nodes", "policy")
PROXY_OF_PRETRAINED = Rule("proxy-of-pretrained", "impossible")
TYPED_AND_EXPORTED = Rule("typed-and-exported", "policy")


def problems(resolution: Resolution, world_size: int | None) -> Iterator[Problem]:
    """The world size, the node size, a proxy's weights, and variables that were both typed and exported."""
    cfg, target = resolution.config, resolution.config.target
    if world_size is not None and world_size != target.num_gpus:
        asked = resolution.typed.get("target.num_gpus", "the recipe")
        yield WORLD_SIZE.error(
            ("target.num_gpus",),
            f"The world size is {world_size}, but {asked} is for {target.num_gpus} GPUs. Start {target.num_gpus} "
            f"ranks, or give -ng {world_size} (target.num_gpus); --proxy local shrinks a recipe to one machine.",
        )
    if resolution.is_typed("target.gpus_per_node") and target.num_gpus % min(target.gpus_per_node, target.num_gpus):
        yield WHOLE_NODES.error(
            ("target.num_gpus", "target.gpus_per_node"),
            f"-ng {target.num_gpus} is not a whole number of nodes of -gn {target.gpus_per_node}. Change either.",
        )
    weights, shrunk = cfg.checkpoint.pretrained_checkpoint, target.proxy and resolution.is_typed("target.proxy")
    if shrunk and weights and weights == cfg.model.hf_model_id:
        yield PROXY_OF_PRETRAINED.error(
            ("target.proxy", "checkpoint.pretrained_checkpoint"),
            f"--proxy shrinks the model, so the weights of {weights} would not fit it. Remove --proxy, and give -ng "
            "with the number of ranks.",
        )
    for name, exported in resolution.exported.items():
        if exported != (typed := show(resolution.config.env_vars.get(name))):
            yield TYPED_AND_EXPORTED.error(
                (ENV_PREFIX + name,),
                f"{ENV_PREFIX}{name}={typed} was given, but the shell exports {name}={exported}. Remove one of them.",
            )
