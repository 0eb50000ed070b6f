"""SIGKILL a two-rank run at seeded random moments. It must end with an unbroken run's weights and metrics."""

import argparse
import tempfile
from pathlib import Path

from support.kills import kill_and_resume

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        struck, mid_save = kill_and_resume(Path(folder), args.kills, args.seed)
    print(f"{struck} kills, {mid_save} of them during a save: same weights, optimizer state and metrics")
    raise SystemExit(struck != args.kills)
