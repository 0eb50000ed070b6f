"""`make test-layouts`: random parallel layouts on two to four ranks, each against one process."""

import argparse
import sys

from support import random_layouts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=range(200))
    seeds, errors = parser.parse_args().seeds, []
    for seed in seeds:
        architecture, settings, cfg = random_layouts.draw(seed)
        try:
            errors.append(random_layouts.error(architecture, cfg))
            outcome = f"{errors[-1]:.1e}"
        except AssertionError as failure:
            errors.append(float("inf"))
            outcome = str(failure)
        if errors[-1] < random_layouts.TOLERANCE:
            print("ok    ", seed, outcome, flush=True)
        else:
            print("FAILED", seed, architecture, settings, outcome, flush=True)
    passed = [error for error in errors if error < random_layouts.TOLERANCE]
    print(f"{len(passed)} of {len(seeds)} passed, the worst of them within {max(passed, default=0):.1e}.")
    return len(passed) < len(seeds)


if __name__ == "__main__":
    sys.exit(main())
