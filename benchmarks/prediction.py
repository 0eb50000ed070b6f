"""How well `plan` predicts runs that it was not fitted to.

    python benchmarks/prediction.py [FILE] [--json]

The sets `held out` and `held-out models` have the runs that no fit has seen, under the committed constants. Every
other step time comes from a new fit, to the evidence and FILE less every run of that model on that GPU. Live memory has
no constant in the fit, so there is nothing to leave out for it.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

import runs
from fitting import held_out

from perf_recipes.errors import ConfigError
from perf_recipes.plan.prediction import predict

_RECENT = "26.06"


def judge(found, seconds):
    """The mean absolute errors as fractions, and the worst runs. What was not measured is null."""
    signed = {
        "memory": {
            one.id: one.predicted_memory().allocated_gib / gib - 1 for one in found if (gib := one.allocated_gib)
        },
        "time": {one.id: seconds[id(one)] / one.step_s - 1 for one in found if one.step_s},
    }
    result = {"rows": len(found)}
    for kind, errors in signed.items():
        worst = max(errors, key=lambda name: abs(errors[name]), default=None)
        result[f"{kind}_rows"] = len(errors)
        result[f"{kind}_error"] = statistics.fmean(map(abs, errors.values())) if errors else None
        result[f"worst_{kind}"] = worst and {"id": worst, "error": errors[worst]}
    return result


def cross_validated(sets, others=()):
    timed = [one for found in sets.values() for one in found if one.step_s]
    seconds = dict(zip(map(id, timed), held_out(timed, runs.training(others)), strict=True))
    return {name: judge(found, seconds) for name, found in sets.items()}


def set_aside():
    """What `plan` prints, which is for the newest container, whichever one ran."""
    found = runs.read("held_out")
    plans = {id(one): predict(one.config) for one in found if one.step_s}
    inside = [low <= one.step_s <= high for one in found if one.step_s for low, high in [plans[id(one)].step_range_s]]
    excess = [one.reserved_gib / one.predicted_memory().reserved_gib - 1 for one in found if one.reserved_gib]
    result = judge(found, {key: plan.step_s for key, plan in plans.items()})
    return result | {"inside_range": statistics.fmean(inside), "most_over_reserved": max(excess)}


def own_summary():
    sets = {}
    for one in runs.read("fit"):
        sets.setdefault("other runs" if one.args else one.id.partition("/")[0], []).append(one)
    for one in runs.published():
        sets.setdefault(f"published, {'since' if one.release >= _RECENT else 'before'} {_RECENT}", []).append(one)
    new = runs.published(held_out=True)
    unseen = judge(new, {id(one): predict(one.config).step_s for one in new})
    return {"held out": set_aside(), "held-out models": unseen} | cross_validated(sets)


def file_summary(rows):
    sets = {row["set"]: [] for row in rows}
    for index, row in enumerate(rows):
        try:
            sets[row["set"]].append(runs.from_row({"id": f"row {index}"} | row))
        except ConfigError as error:
            print(f"Left out {row.get('id', f'row {index}')}: {error}", file=sys.stderr)
    result = cross_validated(sets, [one for found in sets.values() for one in found])
    for name, figures in result.items():
        figures["left_out"] = sum(row["set"] == name for row in rows) - figures["rows"]
    return result


def table(result):
    yield "| Set | Rows | Memory error | Worst | Step-time error | Worst |"
    yield "|---|---|---|---|---|---|"
    for name, figures in result.items():
        cells = [name, str(figures["rows"])]
        for kind in ("memory", "time"):
            worst = figures[f"worst_{kind}"]
            row = worst and worst["id"].split("/", 1)[-1]
            cells += [f"{figures[f'{kind}_error']:.1%}", f"{worst['error']:+.1%} `{row}`"] if worst else ["", ""]
        yield f"| {' | '.join(cells)} |"
    if aside := result.get("held out"):
        yield f"\nHeld out: {aside['inside_range']:.0%} of the step times are inside the printed range."
        yield f"Reserved memory is at most {aside['most_over_reserved']:+.1%} of the prediction."


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="JSON rows as in measured_rows.py; by default, the evidence")
    parser.add_argument("--published", action="store_true", help="judge the evidence as well as FILE")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args, rows = parser.parse_args(), []
    try:
        if args.file:
            document = json.loads(args.file.read_text(encoding="utf-8"))
            rows = document["rows"] if isinstance(document, dict) else document
        incomplete = [row for row in rows if not {"set", "gpu", "layout", "batch", "measured"} <= row.keys()]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        parser.error(f"{args.file} is not a readable file of measured rows ({error})")
    if incomplete:
        parser.error(f"the row {incomplete[0].get('id', '')} lacks one of set, gpu, layout, batch and measured")
    result = file_summary(rows) | (own_summary() if args.published or not args.file else {})
    print(json.dumps(result, indent=2) if args.json else "\n".join(table(result)))


if __name__ == "__main__":
    main()
