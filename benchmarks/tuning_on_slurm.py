"""Does a recipe that was tuned on the Slurm test bed run at the speed that the tuning reported?

    PYTHONPATH=tests python benchmarks/tuning_on_slurm.py [--trials 6] [--runs 3]

One job tunes a two-node proxy on this machine's CPUs, and a rank of its second trial is killed. The winner's recipe is
then launched as jobs of its own. The status is 1 if any of them falls outside the reported 95% interval.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from support import slurm_tuning
from support.testbeds import slurm_bed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=6)
    parser.add_argument("--runs", type=int, default=3, help="of the winner's recipe")
    args = parser.parse_args()
    if reason := slurm_bed.unavailable():
        parser.error(reason)
    with slurm_bed.started() as bed, tempfile.TemporaryDirectory() as name:
        status, found, said = slurm_tuning.tune(bed, Path(name), "--gpu-hours", 2, "--measure", args.trials)
        print(said, flush=True)
        if status:
            return status
        times = [slurm_tuning.run_winner(bed, Path(name), found["recipe"], str(n))[1] for n in range(args.runs)]
    inside = sum(abs(seconds - found["step_s"]) <= found["step_noise_s"] for seconds in times)
    print(f"Reported: {found['step_s']:.4f} +/- {found['step_noise_s']:.4f} s.")
    print(f"Measured: {', '.join(f'{seconds:.4f}' for seconds in times)} s; {inside} of {len(times)} within that.")
    return int(inside < len(times))


if __name__ == "__main__":
    sys.exit(main())
