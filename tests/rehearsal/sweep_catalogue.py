"""`make rehearse-catalogue`: every recipe at its real width and with its features, a few layers deep."""

import argparse
import sys

from comparison.cases import one_of_each
from support.rehearsals import every_stage, flops_ratio, parameters_missing, shortened

from perf_recipes.catalog import list_recipes, load_recipe
from perf_recipes.config.layers import decoder_symbols
from perf_recipes.errors import ConfigError
from perf_recipes.rehearsal import rehearse
from perf_recipes.rehearsal.processes import warm_process
from perf_recipes.rehearsal.wheel import DEFAULT_VERSION
from perf_recipes.resolve import resolve


def shallow(name):
    """Overrides that keep each kind of layer and of schedule, in at most two pipeline ranks of two chunks."""
    cfg = load_recipe(name)
    model, symbols = cfg.model, decoder_symbols(cfg)
    ranks = min(model.pipeline_model_parallel_size, 2)
    chunks = min(model.virtual_pipeline_model_parallel_size or 1, 2) if ranks > 1 else 1
    layers = max(ranks * chunks, 2)
    words = [name, f"-pp {ranks}", f"-vp {chunks}" * (chunks > 1), f"-gb {cfg.target.num_gpus * 16}"]
    if model.hybrid_layer_pattern is not None:
        kinds = one_of_each(symbols)
        words.append(f"""model.hybrid_layer_pattern='"{"|".join([kinds] * ranks * chunks)}"'""")
    else:
        words.append(f"model.num_layers={layers}")
        if "E" in symbols and "-" in symbols:
            words.append(f"model.moe_layer_freq=[0{',1' * (layers - 1)}]")
        if "G" in symbols:
            words.append("model.linear_attention_freq=2")
    for key in (
        "cpu_offloading_num_layers",
        "recompute_num_layers",
        "num_layers_at_end_in_bf16",
        "moe_num_hash_layers",
    ):
        if (cfg.get(f"model.{key}") or 0) > 1:
            words.append(f"model.{key}=1")
    return " ".join(words)


def faults(line, te=DEFAULT_VERSION):
    resolution = shortened(line)
    cfg = resolution.config
    result = rehearse(resolution, every_stage(cfg), te=te, processes=1)
    if not result.ok:
        refused = te != DEFAULT_VERSION and all(error.keys for error in result.errors)  # start-up names what it lacks
        yield from () if refused else dict.fromkeys(error.message for error in result.errors)
        return
    if count := parameters_missing(cfg, result):
        yield f"{count:,} parameters are missing"
    # The formula leaves out the projection before a hybrid's MTP layers, which tells in so shallow a model.
    tolerance = 0.05 if cfg.model.hybrid_layer_pattern and cfg.model.mtp_num_layers else 0.01
    if abs((ratio := flops_ratio(cfg, result)) - 1) > tolerance:
        yield f"FLOPs are {ratio:.3f} of the formula"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=[recipe.name for recipe in list_recipes()])
    parser.add_argument("--te", default=DEFAULT_VERSION, help="on another, start-up may refuse a recipe")
    args, failed = parser.parse_args(), 0
    names = args.recipes
    for name in sorted(names, key=lambda name: warm_process(resolve([name]).config)):
        try:
            problems = list(faults(shallow(name), args.te))
        except ConfigError as error:
            problems = [str(error)]
        failed += bool(problems)
        print("FAILED" if problems else "ok    ", name, *(f"\n  {problem}" for problem in problems), flush=True)
    print(f"{len(names) - failed} of {len(names)} passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
