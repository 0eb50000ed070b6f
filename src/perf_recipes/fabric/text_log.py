"""nccl-tests' printed output, from the layouts of 2019 to those with timestamps and per-iteration columns."""

import itertools
import re
from collections.abc import Iterable
from enum import IntEnum

from perf_recipes.fabric.runs import Device, Row, Run, Timing
from perf_recipes.logs.failures import CONNECTION, HINTS, NCCL_WARNING, Failure, FailureReader, nearer
from perf_recipes.logs.prefixes import LearnedPrefixes, origin

_NUMBER = r"-?\d{1,20}(?:\.\d{1,20})?(?:e[+-]\d\d)?"
_CELL = re.compile(rf"\s+({_NUMBER}(?![\d.:-])|N/A|-?nan\b|inf\b)")
_ROW = re.compile(
    r"(?<![\d.])(\d{1,20})\s++(\d{1,20})\s++(u?int\d+|half|float|double|bfloat16|f8e\dm\d)\b"
    r"(?:\s+(sum|prod|max|min|avg|mulsum|none))?"
)
_RANK = re.compile(
    r"Rank\s+(\d{1,9})(?:\s+Group\s+(\d{1,9}))?\s+Pid\s+(\d+)\s+on\s+(\S+)\s+device\s+\d+\s+\[(.*?)\]\s*(.*)"
)
_FOOTER = re.compile(rf"(Out of bounds values|Avg bus bandwidth)\s*:\s*({_NUMBER})(?:\s+(\w+))?\s*$")
_FAILURE = re.compile(r"Test (?:NCCL |CUDA |MPI )?failure \S+(?: '(.*)')?|Test timeout.*")
_LAUNCHER_FAILURE = re.compile(
    r"srun: error: .*(?:Exited with|Killed|Terminated|Segmentation|Aborted|Out Of Memory).*|CANCELLED AT .*"
    r"|mpirun (?:noticed|detected) that .*|Segmentation fault.*|ChildFailedError"
)
_COMMENT = re.compile(
    r"#\s*+(?=nccl-tests version |Collective test starting: |nThread|Recipe group: "
    r"|Rank\s|size\s+count|Out of bounds|Avg bus)"
)
_MPIRUN_TAG = re.compile(r"\[\d+,\d+\]<std(?:out|err)>:")


class _Part(IntEnum):
    """The parts of a run, in the order printed. A part that comes out of order starts the next run."""

    VERSION, NAME, SETTINGS, DEVICES, HEADER, ROWS, BOUNDS, AVERAGE = range(8)


def read_text(lines: Iterable[str], source: str) -> list[Run]:
    """Every run in the lines. Whatever else is among them is passed over."""
    reader, lines = _Reader(source), (line[:4096] for line in lines)
    first = list(itertools.islice(lines, 1000))
    for line in first:
        if found := _COMMENT.search(line):
            reader.prefixes.learn(line[: found.start()])
    for number, line in enumerate(itertools.chain(first, lines), 1):
        reader.read(line, number)
    return reader.runs


class _Reader:
    def __init__(self, source: str) -> None:
        self.source, self.part, self.width = source, _Part.AVERAGE, 4
        self.runs: list[Run] = []
        self.prefixes, self.failures = LearnedPrefixes(), FailureReader()
        self.early_trouble: Failure | None = None
        self.head: re.Match[str] | None = None
        """The start of a row that is not whole yet: rows are printed in pieces, and other output lands between."""
        self.cells: list[str] = []
        self.blank_redop = False
        """Whether the header names a redop. Before 2022, only alltoall left that column empty."""

    def read(self, raw: str, number: int) -> None:
        text = self.prefixes.body(raw)
        text = _MPIRUN_TAG.sub(" ", text) if "<std" in text else text
        if head := _ROW.search(text):
            self.head, self.cells = head, []
            self._add_cells(text, head.end())
        elif comment := _COMMENT.search(text):
            self._comment(text[comment.end() :].strip())
        elif self.head:
            self._add_cells(f" {text}", 0)
        if "Test " in text and (failure := _FAILURE.search(text)):
            before = re.search(r"([\w.-]{1,253})(?: pid \d+)?: $", raw[: raw.find(failure[0])][-280:])
            self._fail((failure[1] or failure[0]).strip(" /"), before[1] if before else origin(raw)[1])
        elif self.runs and (failure := _LAUNCHER_FAILURE.search(text)):
            self._fail(failure[0].strip(" *"), None)
        elif not _COMMENT.search(text) and any(map(text.lower().__contains__, HINTS)):
            self._trouble(self.failures.read(raw, text, number))

    def _trouble(self, failure: Failure | None) -> None:
        if failure is None or failure.kind in (NCCL_WARNING, CONNECTION):
            return
        if self.runs:
            self.runs[-1].trouble = nearer(self.runs[-1].trouble, failure)
        elif failure.kind == "hardware":  # a launcher may fail and try again before the first run
            self.early_trouble = failure

    def _enter(self, part: _Part) -> Run:
        if part < self.part or (part == self.part and part not in (_Part.DEVICES, _Part.ROWS)):
            self.runs.append(Run(self.source, trouble=self.early_trouble))
            self.width, self.blank_redop, self.early_trouble = 4, False, None
        self.part, self.head = part, None
        return self.runs[-1]

    def _fail(self, error: str, host: str | None) -> None:
        """After a footer, the failure is that of a run that printed nothing else."""
        if not self.runs or (self.runs[-1].ended and not self.runs[-1].error):
            self.runs.append(Run(self.source))
            self.part = _Part.AVERAGE
        if not (run := self.runs[-1]).error:
            run.error, run.failed_host = error[:300] or "an unnamed error", host

    def _comment(self, text: str) -> None:
        words = text.split()
        if text.startswith("nccl-tests version "):
            self._enter(_Part.VERSION).version = words[2]
        elif text.startswith("Collective test starting: "):
            run = self._enter(_Part.NAME)
            run.collective, run.named = words[3].rpartition("/")[2].partition("_perf")[0], "log"
        elif text.startswith("nThread"):
            self._enter(_Part.SETTINGS)
        elif text.startswith("Recipe group: ") and self.runs:
            self.runs[-1].label = text.partition(": ")[2]
        elif found := _RANK.match(text):
            device = Device(int(found[1]), int(found[2] or 0), found[4], found[6], found[3], found[5])
            if device.rank == 0 and self.part == _Part.DEVICES:
                self.part = _Part.AVERAGE
            self._enter(_Part.DEVICES).devices.append(device)
        elif words[:3] == ["size", "count", "type"]:
            self._enter(_Part.HEADER)
            self.width = 8 if "i_min" in words else 4
            self.blank_redop = "redop" in words
        elif found := _FOOTER.match(text):
            if found[1].startswith("Out"):
                self._enter(_Part.BOUNDS).out_of_bounds = int(float(found[2])) or int(found[3] == "FAILED")
            else:
                run = self._enter(_Part.AVERAGE)
                run.avg_busbw, run.below_own_limit, run.ended = float(found[2]), found[3] == "FAILED", True

    def _add_cells(self, text: str, start: int) -> None:
        while cell := _CELL.match(text, start):
            self.cells.append(cell[1])
            start = cell.end()
        head, cells, root = self.head, self.cells, None
        if cells and re.fullmatch(r"-?\d{1,4}", cells[0]):  # A time this short is printed with decimals.
            root, cells = int(cells[0]), cells[1:]
        width = 8 if len(cells) == 16 else self.width
        if not head or len(cells) != 2 * width or "N/A" in cells[:3] + cells[width : width + 3]:
            return
        halves = tuple(
            Timing(float(time), float(algbw), float(busbw), None if wrong == "N/A" else float(wrong))
            for time, algbw, busbw, wrong in (cells[:4], cells[width : width + 4])
        )
        redop = head[4] or ("" if self.blank_redop else None)
        self._enter(_Part.ROWS).rows.append(Row(int(head[1]), int(head[2]), head[3], redop, root, halves))
