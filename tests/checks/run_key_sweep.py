"""The whole sweep of keys: `make key-sweep`."""

import argparse

from support import key_sweep
from support.differential import disagreements
from support.key_values import KEYS, OUR_KEYS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ours", action="store_true", help="only the keys that our own rules check, which is quicker")
    args = parser.parse_args()
    keys = OUR_KEYS if args.ours else KEYS
    singles = key_sweep.singles(keys)
    found = key_sweep.sweep([*singles, *key_sweep.pairs(args.pairs, args.seed, keys)])
    wrong, refused = disagreements(found), sum(bool(case.rules) for case in found)
    print(*wrong, sep="\n")
    print(
        f"{len(keys)} keys: {len(singles)} single settings and {args.pairs} pairs, on {len(key_sweep.RECIPES)} recipes."
    )
    print(f"{len(found) - refused} accepted, {refused} refused as impossible, {len(wrong)} disagreements.")
    print(f"{key_sweep.asked(found)} of those had a key that is not ours. The other lines were refused by policy.")
    return 1 if wrong else 0


if __name__ == "__main__":
    raise SystemExit(main())
