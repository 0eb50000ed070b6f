"""How well `accept` names bad nodes in SIMULATED clusters. Run it with tests/ on the path: `make isolation`."""

import argparse
import json

from support.simulated_cluster import NOISE, SHAPES, study


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--clusters", type=int, default=400, help="of each size; a quarter are sound")
    args = parser.parse_args()
    for gpu, nodes in SHAPES:
        found = study(gpu, nodes, range(args.seed, args.seed + args.clusters))
        print(json.dumps({"source": "simulated", "noise": NOISE, "gpu": gpu, "nodes": nodes, **found}), flush=True)


if __name__ == "__main__":
    main()
