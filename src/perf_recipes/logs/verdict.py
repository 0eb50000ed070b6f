"""The three answers that a log can get."""

from collections.abc import Iterable
from enum import StrEnum


class Verdict(StrEnum):
    """From best to worst. `INCOMPLETE` means that nothing failed, and that the evidence is too little for a pass."""

    PASSED = "PASSED"
    INCOMPLETE = "INCOMPLETE"
    FAILED = "FAILED"

    @classmethod
    def worst(cls, verdicts: Iterable["Verdict"]) -> "Verdict":
        """The verdict on a whole, from those on its parts. With no parts it is `INCOMPLETE`."""
        return max(verdicts, key=list(cls).index, default=cls.INCOMPLETE)

    @property
    def exit_status(self) -> int:
        """Only a pass is 0."""
        return int(self is not Verdict.PASSED)
