"""Fit the step-time model to the evidence, and write the constants that `plan` and `tune` use.

python benchmarks/fit_constants.py [--check]
"""

import argparse
import json
import math
import statistics
import sys

from fitting import fit, held_out, usable
from runs import training

from perf_recipes.model.spec import ModelSpec
from perf_recipes.plan.evidence import features_of
from perf_recipes.plan.pricing import FIT_FILE, FIT_VERSION
from perf_recipes.tuning import precision_of

_SIZES = ("target.num_gpus", "model.seq_length", "model.hidden_size")
_RECENT, _COVERED = "26.06", 80


def document(rows):
    """The constants; the error that most held-out rows of recent software stay within; and what the rows cover."""
    recent = [one for one in rows if (one.release or _RECENT) >= _RECENT]
    misses = [abs(math.log(seconds / one.step_s)) for one, seconds in zip(recent, held_out(recent, rows), strict=True)]
    configs = [one.config for one in rows]
    gpus = sorted({cfg.target.gpu for cfg in configs})
    return {
        "version": FIT_VERSION,
        "constants": {name: float(f"{value:.4g}") for name, value in fit(rows)[0].items()},
        "spread": round(math.exp(statistics.quantiles(misses, n=100)[_COVERED - 1]) - 1, 2),
        "evidence": {
            "rows": len(rows),
            "precisions": {gpu: sorted({precision_of(c) for c in configs if c.target.gpu == gpu}) for gpu in gpus},
            "sizes": {key: [limit(cfg.get(key) for cfg in configs) for limit in (min, max)] for key in _SIZES},
            "layers": sorted({type(layer).__name__ for cfg in configs for layer in ModelSpec(cfg).layers}),
            "features": sorted(set().union(*map(features_of, configs))),
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the constants have moved")
    args = parser.parse_args()
    fitted = document(usable(training()))
    if not args.check:
        FIT_FILE.write_text(json.dumps(fitted, indent=1) + "\n", encoding="utf-8")
        print(f"Wrote {len(fitted['constants'])} constants, fitted to {fitted['evidence']['rows']} rows.")
        return 0
    kept = json.loads(FIT_FILE.read_text(encoding="utf-8"))["constants"]
    moved = [
        name for name, value in fitted["constants"].items() if not math.isclose(value, kept.get(name, 0), rel_tol=0.01)
    ]
    print(f"A new fit moves {', '.join(moved)}." if moved else "The constants are those of a new fit.")
    return int(bool(moved))


if __name__ == "__main__":
    sys.exit(main())
