"""What each node of a tuning job runs. The job's terms come first, and then the command line that is tuned."""

import json
import os
import signal
import sys
from pathlib import Path

from perf_recipes.cli.status import exit_status
from perf_recipes.launch.pod import JOB
from perf_recipes.plan.trials.job import Terms, run_node
from perf_recipes.plan.trials.record import IN_LOG
from perf_recipes.plan.trials.text import tuning_text
from perf_recipes.resolve import add_flags, parse_args, resolve
from perf_recipes.resolve.flags import Parser


def main(words: list[str]) -> int:
    """The status is 0 only if the tuning passed, or this is not the first node."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to kill the trial and write the record on the way out
    add_flags(parser := Parser(add_help=False))
    parser.add_argument("--out", required=True)
    parser.add_argument("--save_config_filepath")
    terms, args = Terms.parse(words[0]), parse_args(parser, words[1:])
    if (tuning := run_node(terms, lambda exported: resolve(args, environ=exported), Path(args.out))) is None:
        return 0
    print(f"\n{tuning_text(tuning)}")
    if JOB in os.environ:  # A pod's volume is out of its submitter's sight.
        print(IN_LOG + json.dumps(tuning.to_json()))
    return tuning.result.exit_status


if __name__ == "__main__":
    sys.exit(exit_status(lambda: main(sys.argv[1:])))
