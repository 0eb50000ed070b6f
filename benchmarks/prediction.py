"""How well `plan` predicts rows that it was not fitted to.

    python benchmarks/prediction.py [FILE] [--published] [--json]

Each row's step time comes from a new fit, to FILE and the reference data less every row of that model on that GPU, in
any container. Live memory has no fitted constant, so there is nothing to leave out for it.
"""

import argparse
import json
import statistics
import sys

from fitting import held_out
from measured_rows import predicted_memory
from timed_rows import REFERENCE, published_rows, read_rows, reference_rows, timed

_RECENT = "26.06"


def errors(rows):
    """For each row that can be described: its set, its name, and the signed errors in memory and in time."""
    found, skipped = timed(rows)
    for name, why in skipped.items():
        print(f"Left out {name}: {why}", file=sys.stderr)
    with_time = [one for one in found if one.step_s]
    seconds = dict(zip(map(id, with_time), held_out(with_time, reference_rows(found)), strict=True))
    for index, one in enumerate(found):
        gib = one.row["measured"].get("peak_allocated_gib")
        memory = predicted_memory(one.row) / gib - 1 if gib else None
        time = seconds[id(one)] / one.step_s - 1 if one.step_s else None
        yield one.row["set"], one.row.get("id", f"row {index}"), {"memory": memory, "time": time}


def summary(rows):
    """For each set, the mean absolute errors as fractions, and the worst rows. What was not measured is null."""
    judged, result = list(errors(rows)), {}
    for name in dict.fromkeys(row["set"] for row in rows):
        own = [(row, signed) for group, row, signed in judged if group == name]
        result[name] = {"rows": len(own), "left_out": sum(row["set"] == name for row in rows) - len(own)}
        for kind in ("memory", "time"):
            known = [{"id": row, "error": signed[kind]} for row, signed in own if signed[kind] is not None]
            result[name][f"{kind}_error"] = statistics.fmean(abs(row["error"]) for row in known) if known else None
            result[name][f"worst_{kind}"] = max(known, key=lambda row: abs(row["error"]), default=None)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", default=REFERENCE / "measured.json", help="shaped like measured.json")
    parser.add_argument("--published", action="store_true", help="judge every row of published.csv as well")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args()
    try:
        rows = read_rows(args.file)
        for row in published_rows() if args.published else ():
            rows.append(row | {"set": f"published, {'since' if row['container'] >= _RECENT else 'before'} {_RECENT}"})
        incomplete = [row for row in rows if not {"set", "gpu", "layout", "batch", "measured"} <= row.keys()]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        parser.error(f"{args.file} is not a readable file shaped like measured.json ({error})")
    if incomplete:
        parser.error(f"the row {incomplete[0].get('id', '')} lacks one of set, gpu, layout, batch and measured")
    result = summary(rows)
    print(json.dumps(result, indent=2) if args.json else "\n".join(table(result)))


if __name__ == "__main__":
    main()
