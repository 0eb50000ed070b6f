"""Does `tune` find the layouts that NVIDIA published?

    python benchmarks/layouts.py [--since 26.08] [--json]

For the newest result of each model, GPU and precision, the catalogue's recipe is tuned at that result's number of
GPUs, batch and sequence length. The published layout agrees if its sizes are among the five that `tune` prints, or if
the same recipe with those sizes is predicted within 5% of the best.
"""

import argparse
import json
import sys

from perf_recipes import catalog
from perf_recipes.config.published import published_results
from perf_recipes.errors import ConfigError
from perf_recipes.plan import Candidate, plan, tune
from perf_recipes.resolve import resolve

_SIZES = {
    "tp": "model.tensor_model_parallel_size",
    "pp": "model.pipeline_model_parallel_size",
    "vp": "model.virtual_pipeline_model_parallel_size",
    "cp": "model.context_parallel_size",
    "ep": "model.expert_model_parallel_size",
    "micro_batch_size": "train.micro_batch_size",
}
_CLOSE = 0.05


def newest_results(since):
    newest = {}
    for row in sorted(published_results(), key=lambda row: row.release, reverse=True):
        if not row.variant and row.container >= since:
            newest.setdefault((row.model, row.gpu, row.precision), row)
    return list(newest.values())


def compare(row):
    recipe = catalog.find_recipe(row.model, row.gpu, row.precision, num_gpus=row.num_gpus)
    words = [recipe, "-ng", str(row.num_gpus), "-gb", str(row.global_batch_size), "-sl", str(row.seq_length)]
    if row.fsdp is not None and bool(row.fsdp) != catalog.load_recipe(recipe).ddp.use_megatron_fsdp:
        words.append(f"ddp.use_megatron_fsdp={bool(row.fsdp)}")
    sizes = {key: getattr(row, name) or 1 for name, key in _SIZES.items()}
    theirs = plan(resolve([*words, *(f"{key}={size}" for key, size in sizes.items())], environ={}))
    found = tune(resolve(words, environ={}))
    is_theirs = [all((one.plan.config.get(key) or 1) == size for key, size in sizes.items()) for one in found]
    gain = theirs.step_s / found[0].plan.step_s - 1
    return {
        "recipe": recipe,
        "container": row.container,
        "published": Candidate((), theirs).layout,
        "published_fits": theirs.fits,
        "best": found[0].layout,
        "overrides": list(found[0].overrides),
        "place": is_theirs.index(True) + 1 if any(is_theirs) else None,
        "gain": gain,
        "agrees": any(is_theirs) or gain <= _CLOSE,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--since", default="", metavar="CONTAINER", help="leave out results that are older")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args, results = parser.parse_args(), []
    for row in newest_results(args.since):
        try:
            results.append(compare(row))
        except ConfigError as error:
            print(f"{row.model} on {row.gpu} in {row.precision}: {error}", file=sys.stderr)
            results.append({"container": row.container, "agrees": False, "gain": 0})
    if args.json:
        print(json.dumps({"agreeing": sum(one["agrees"] for one in results), "results": results}, indent=2))
        return
    print("| Recipe | Container | Published layout | Its place | Predicted best | Gain |\n|---|---|---|---|---|---|")
    for one in filter(lambda one: one["gain"] > _CLOSE, results):
        cells = f"`{one['recipe']}`", one["container"], one["published"], one["place"] or "", one["best"]
        print(f"| {' | '.join(map(str, cells))} | {one['gain']:.0%} |")
    for since in sorted({one["container"][:5] for one in results}, reverse=True):
        agree = [one["agrees"] for one in results if one["container"] >= since]
        print(f"Since {since}: {sum(agree)} of {len(agree)} agree ({sum(agree) / len(agree):.0%}).")


if __name__ == "__main__":
    main()
