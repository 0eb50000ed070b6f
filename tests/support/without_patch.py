"""Train with one patch left out."""

from perf_recipes.runtime.patches import no_cuda, no_engine
from support import same_weights


def train(ranks, cfg, target):
    """Run in a forked rank only: the patch stays out for the life of the process."""
    for module in (no_cuda, no_engine):
        for name in ("PATCHES", "WHILE_BUILDING_OPTIMIZER"):
            setattr(module, name, [patch for patch in getattr(module, name) if patch.target != target])
    if target == "views":
        no_cuda.torch_views = list
    return same_weights.train(ranks, cfg)
