"""torchrun, less the traceback that it prints of itself after a rank has already said what went wrong."""

import sys

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import main

from perf_recipes.cli.status import FAILED

if __name__ == "__main__":
    try:
        main()
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        how = (
            f"was killed by {failure.signal_name()}"
            if failure.exitcode < 0
            else f"ended with status {failure.exitcode}"
        )
        print(f"The run failed: rank {rank} {how}.", file=sys.stderr)
        sys.exit(FAILED)
    except SignalException as error:
        print(f"The run was stopped by {error.sigval.name}.", file=sys.stderr)
        sys.exit(FAILED)
