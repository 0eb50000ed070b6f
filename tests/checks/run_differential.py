"""The whole differential run: `make differential`."""

import argparse

from support.differential import IMPOSSIBLE, cases, command_lines, disagreements, rehearse_cases


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1250, help="command lines to draw")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    found = cases(command_lines(args.count, args.seed))
    rehearse_cases(found)
    wrong, refused = disagreements(found), sum(bool(case.rules) for case in found)
    shown = {rule for case in found if len(case.rules) == 1 and case.failure for rule in case.rules}
    silent = sorted(IMPOSSIBLE - shown)
    print(*wrong, sep="\n")
    print(f"{len(found) - refused} accepted, {refused} refused as impossible, {len(wrong)} disagreements.")
    print(f"{len(shown)} rules were the only refusal of a config that failed. Never so: {', '.join(silent) or 'none'}.")
    return 1 if wrong or silent else 0


if __name__ == "__main__":
    raise SystemExit(main())
