"""Do ten trials find the best layout of a simulated cluster whose costs differ from the model's?

    python benchmarks/tuning.py [--set fresh|development] [--clusters 20] [RECIPE...] [--json]

A simulated cluster is the cost model with other constants. Each is multiplied by its own draw from 0.7 to 1.3, and so
are the transfer costs of each token dispatcher, for which the model has one rate. Memory is 0.9 to 1.1 times the
prediction, with a random part of the margin for library versions, and a layout that needs more than the GPU has fails.
Each measurement has 1% of noise. A "rough" cluster also has effects that the cost model cannot express: up to 2% each
way for every value of TP, PP, CP, EP, the micro-batch and the dispatcher.

The tuner's own loop gets ten trials, counting the recipe's and those that fail. Its pick is compared, without noise,
with the best that fits and passes `check` among all sizes, recomputes, interleavings, cuts, dispatchers, graph scopes
and overlaps of experts and tensors. That sweep skips only what a lower bound rules out. The other overlaps never cost
time in the model, so they are thrown only on the best layouts. As in `tune`, experts stay within NVLink if the
recipe's do.
"""

import argparse
import copy
import json
import math
import random
import statistics
import sys

import numpy as np

from perf_recipes.checks import alignment, grids, pipeline
from perf_recipes.config.arithmetic import VP
from perf_recipes.memory.estimate import memory_of
from perf_recipes.model.spec import ModelSpec
from perf_recipes.plan.balancing import written
from perf_recipes.plan.pricing import CostModel, fitted, pipeline_seconds, step_parts
from perf_recipes.plan.ranking import SIZES
from perf_recipes.plan.space import BATCH
from perf_recipes.plan.trials import switches
from perf_recipes.plan.trials.loop import Limits, Loop
from perf_recipes.plan.trials.options import Options
from perf_recipes.plan.trials.record import Tuning
from perf_recipes.plan.trials.surrogate import Outcome
from perf_recipes.plan.workload import workload_of
from perf_recipes.resolve import resolve

SETS = {
    "development": (
        "llama3_70b_pretrain_64gpu_h100_fp8cs",
        "qwen3_30b_a3b_pretrain_8gpu_gb300_bf16",
        "deepseek_v3_pretrain_256gpu_gb300_fp8mx",
    ),
    "fresh": (
        "llama3_8b_pretrain_8gpu_h100_bf16",
        "llama3_70b_pretrain_64gpu_gb200_fp8mx",
        "llama31_405b_pretrain_256gpu_gb300_fp8cs",
        "nemotron_3_nano_pretrain_8gpu_gb300_fp8mx",
        "gpt_oss_120b_pretrain_64gpu_gb200_bf16",
        "qwen3_235b_a22b_pretrain_256gpu_gb200_fp8mx",
        "deepseek_v3_pretrain_256gpu_gb200_bf16",
        "qwen3_30b_a3b_pretrain_16gpu_h100_bf16",
    ),
}
"""The tuner's settings were chosen on the first set alone. A cluster's draws follow from its recipe and its number."""
TRIALS, CLOSE = 10, 0.02
COSTS, MEMORY, NOISE, ROUGH = 0.3, 0.1, 0.01, 0.02
_TP_OVERLAP = "comm_overlap.tp_comm_overlap"


class Clusters:
    """So many plain clusters, then as many rough ones. Each figure is an array with a value for each."""

    def __init__(self, name, count, hardware):
        self.name, self.count, self.hardware, self._draws, self._truths = name, count, hardware, {}, {}
        self.constants = {key: value * self.draw(key, COSTS) for key, value in fitted()["constants"].items()}
        self.memory, self.margin = self.draw("memory", MEMORY), self.draw("margin", 1) / 2

    def draw(self, what, width):
        if what not in self._draws:
            each = [random.Random(f"{self.name} {index} {what}").uniform(-1, 1) for index in range(2 * self.count)]
            self._draws[what] = np.array(each)
        return 1 + width * self._draws[what]

    def costs(self, cfg):
        slower = self.draw(f"dispatcher {cfg.get(switches.BACKEND)}", COSTS)
        rates = {key: self.constants[key] / slower for key in ("dispatch_nvlink", "dispatch_network")}
        return CostModel(self.hardware, self.constants | rates | {"dispatch_s": self.constants["dispatch_s"] * slower})

    def roughness(self, cfg):
        keys = [*(key for key in SIZES.values() if key != VP), switches.BACKEND]
        factors = math.prod(self.draw(f"rough {key} {cfg.get(key)}", ROUGH) for key in keys)
        return np.where(np.arange(2 * self.count) < self.count, 1, factors)

    def seconds(self, spec):
        return sum(step_parts(workload_of(spec, self.hardware), self.costs(spec.cfg)).values()) * self.roughness(
            spec.cfg
        )

    def fits(self, memory):
        used = memory.peak_used_gib + self.margin * (memory.needed_gib - memory.peak_used_gib)
        return used * self.memory <= memory.capacity_gib

    def truth(self, runnable):
        """Its step times, infinite where it does not fit; and its peaks."""
        if runnable.overrides not in self._truths:
            memory = memory_of(spec := ModelSpec(runnable.config))
            seconds = np.where(self.fits(memory), self.seconds(spec), math.inf)
            self._truths[runnable.overrides] = seconds, memory.peak_allocated_gib * self.memory
        return self._truths[runnable.overrides]


class Sweep:
    """The best step time of each cluster, by branch and bound over the whole space. It takes no part in tuning."""

    def __init__(self, options, clusters):
        self.options, self.clusters = options, clusters
        self.best, self.changes = np.full(2 * clusters.count, math.inf), [None] * 2 * clusters.count

    def offer(self, changes):
        if runnable := self.options.checked(changes):
            seconds = self.clusters.truth(runnable)[0]
            for index in np.flatnonzero(seconds < self.best):
                self.best[index], self.changes[index] = seconds[index], changes

    def run(self):
        for style in self.options.styles():
            self._style(style, 1)
            if not self.options.resolution.config.get(_TP_OVERLAP):
                self._style(style | {_TP_OVERLAP: True}, 2)
        for changes in {repr(one): one for one in self.changes if one is not None}.values():
            for thrown in switches.overlaps(self.options.resolution, self.options.checked(changes).config)[1:]:
                self.offer(changes | thrown)
        return self.best

    def _style(self, style, least_tp):
        search = self.options.search(style)
        true = copy.copy(search)
        true.costs, true._costs = self.clusters.costs(search.space.cfg), {}
        true._straggling = 1  # so that the bound is never above the truth
        for sizes in search.space.sizes(search.batch):
            chunks = search.space.chunks(sizes.pp, search._microbatches(sizes))
            if sizes in search.settled or not chunks or sizes.tp < least_tp:
                continue
            spec = ModelSpec(search._config(sizes, 0, 1))
            if any(grids.problems(spec.cfg)) or any(spec.constraints()) or any(alignment.problems(spec)):
                continue
            rough = self.clusters.roughness(spec.cfg)
            for level in range(len(search.recomputes)):
                if not any((true._bound(sizes, level, count) * rough < self.best).any() for count in {1, max(chunks)}):
                    if level == 0:  # Recompute only adds work.
                        break
                    continue
                least = search._least_gib(sizes, level) if search.space.may_cut else 0
                within = least * self.clusters.memory <= search.hardware.gpu.memory_gib
                for count in chunks:
                    if (within & (true._bound(sizes, level, count) * rough < self.best)).any():
                        self._cuts(search, true, style, sizes, level, count, np.where(within, rough, math.inf))

    def _cuts(self, search, true, style, sizes, level, count, rough):
        for cut in search._cuts(sizes, level, count):
            stages = true._layer_costs(sizes, level, count).stages(cut)
            if not (pipeline_seconds(stages, sizes.pp, search._microbatches(sizes)) * rough < self.best).any():
                continue
            spec = ModelSpec(cfg := search._config(sizes, level, count, cut))
            if (
                any(pipeline.problems(cfg))
                or not (faster := self.clusters.seconds(spec) < self.best * (1 - 1e-9)).any()
            ):
                continue
            if (faster & self.clusters.fits(memory_of(spec))).any() and self.options.allows(cfg):
                changes = sizes.changes() | {VP: count if count > 1 else None, BATCH: search.batch}
                changes |= (written(cfg, cut) if sizes.pp > 1 else {}) | search.recomputes[level]
                self.offer(changes | search.variants.extras(sizes) | style)


def tune_on(clusters, index, options, pool, trials=TRIALS):
    """The tuning of one cluster, and the true step time of each config that it ran."""
    noise, true = random.Random(f"{clusters.name} {index} noise"), {}

    def runner(runnable, _):
        seconds, peak = (float(each[index]) for each in clusters.truth(runnable))
        true[runnable.overrides] = seconds
        if seconds == math.inf:
            return "", Outcome(out_of_memory=True)
        return "", Outcome(seconds * math.exp(noise.gauss(0, NOISE)), peak)

    Loop(pool, options.runnable, runner, tuning := Tuning("", "", "", 0), Limits(trials=trials)).tune()
    return tuning, true


def cases(name, count):
    options = Options(resolve(name.split(), environ={}))
    pool, clusters = options.gather(), Clusters(name, count, options.hardware)
    tunings = [tune_on(clusters, index, options, pool) for index in range(2 * count)]
    sweep = Sweep(options, clusters)
    for option, runnable in list(options._runnables.items()):  # to give the bound a start
        if runnable and (clusters.truth(runnable)[0] < sweep.best).any():
            sweep.offer(option.changes)
    best = sweep.run()
    predicted = next(
        options.runnable(one)
        for one in sorted(pool, key=lambda one: one.step_s)
        if one.memory.fits and options.runnable(one)
    )
    for index, (tuning, true) in enumerate(tunings):
        pick = next((tuple(one.overrides) for one in tuning.trials if one.option == tuning.finalist), None)
        found, own = tuning.comparison, true.get((), math.inf)
        has_gain = found and found.gain and found.gain_noise is not None
        yield {
            "recipe": name,
            "rough": index >= count,
            "regret": true.get(pick, math.inf) / best[index] - 1,
            "regret_after_repeats": true[tuple(found.winner.overrides)] / best[index] - 1 if found else math.inf,
            "regret_of_prediction": clusters.truth(predicted)[0][index] / best[index] - 1,
            "regret_of_recipe": own / best[index] - 1,
            "trials": sum(not one.is_repeat for one in tuning.trials),
            "out_of_memory": sum(one.out_of_memory for one in tuning.trials),
            "covered": abs(own / true[pick] - 1 - found.gain) <= found.gain_noise if has_gain else None,
            "best": options.checked(sweep.changes[index]).layout,
            "pick": found and found.winner.layout,
        }


def summary(rows):
    def close(key):
        return sum(bool(row[key] <= CLOSE) for row in rows)

    covered = [bool(row["covered"]) for row in rows if row["covered"] is not None]
    return {
        "clusters": len(rows),
        "within_2_percent": close("regret"),
        "after_repeats": close("regret_after_repeats"),
        "best_predicted": close("regret_of_prediction"),
        "recipe_itself": close("regret_of_recipe"),
        "worst": round(float(max(row["regret"] for row in rows)), 4),
        "mean_trials": round(statistics.fmean(row["trials"] for row in rows), 1),
        "mean_out_of_memory": round(statistics.fmean(row["out_of_memory"] for row in rows), 1),
        "gain_within_its_interval": f"{sum(covered)} of {len(covered)}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help="in place of a set; quote it with any flags")
    parser.add_argument("--set", choices=SETS, default="fresh")
    parser.add_argument("--clusters", type=int, default=20, help="of each kind, for each recipe")
    parser.add_argument("--misses", action="store_true", help="list the clusters where the pick is not within 2%%")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args, rows, table = parser.parse_args(), [], {}
    for name in args.recipes or SETS[args.set]:
        rows += (own := list(cases(name, args.clusters)))
        table[name] = summary([row for row in own if not row["rough"]])
        rough = summary([row for row in own if row["rough"]])
        print(f"{name}: {table[name]}\n  rough: {rough}", file=sys.stderr, flush=True)
        for row in own:
            if args.misses and row["regret"] > CLOSE:
                print(f"  {row}", file=sys.stderr, flush=True)
    table["all"], table["all, rough"] = (summary([row for row in rows if row["rough"] == kind]) for kind in (0, 1))
    if args.json:
        print(json.dumps({"source": "simulated", **table}, indent=2))
        return
    print(f"| Simulated | {' | '.join(table['all'])} |\n{'|---' * (1 + len(table['all']))}|")
    for name, figures in table.items():
        print(f"| {name} | {' | '.join(map(str, figures.values()))} |")


if __name__ == "__main__":
    main()
