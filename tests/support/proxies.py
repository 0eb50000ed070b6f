from perf_recipes.resolve import resolve
from support.runs import trainer


def local(recipe, nproc=1, *words):
    return resolve([recipe, "--proxy", "local", "--nproc", str(nproc), *words], environ={})


def distinct(names, nproc, *words):
    """One recipe's name and proxy for each different proxy among them."""
    found = {}
    for name in names:
        cfg = local(name, nproc, *words).config
        values = {key: value for key, value in cfg.flat().items() if not key.startswith(("target.", "model.hf_"))}
        found.setdefault(repr(sorted(values.items())), (name, cfg))
    return dict(found.values())


def train(ranks, cfg):
    with trainer(cfg, ranks=ranks) as started:
        return list(started.steps())
