"""How commands end: a sentence and an exit status for what users can mend, and a traceback only for a bug."""

import json
import os
import sys
import time
from collections.abc import Callable

from perf_recipes.errors import ConfigError, RunStopped, TrainingError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
STOPPED = os.EX_TEMPFAIL
"""75: the run saved and stopped early, and the same command resumes it."""


def exit_status(command: Callable[[], int], *, as_json: bool = False) -> int:
    """Call `command`, and turn the errors that a sentence explains into that sentence."""
    try:
        return command()
    except ConfigError as error:
        return _refuse(error, as_json)
    except TrainingError as error:
        _complain(error)
        return FAILED
    except RunStopped:  # the log has said so
        return STOPPED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except OSError as error:
        if error.filename is None:
            raise
        refusal = ConfigError(f"Cannot use {error.filename}: {error.strerror}. Fix that, or choose another path.")
        return _refuse(refusal, as_json)


def _refuse(error: ConfigError, as_json: bool) -> int:
    if as_json:
        from perf_recipes.checks import failure_summary

        print(json.dumps(failure_summary(error), indent=2))
    _complain(error)
    return BAD_INPUT


def _complain(error: Exception) -> None:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # All ranks usually have the same complaint. If the node's first has it too, torchrun ends this one meanwhile.
        time.sleep(3)
    print("\n".join(f"error: {line}" for line in str(error).splitlines()), file=sys.stderr, flush=True)
