import gzip
import random
import tracemalloc

import pytest

from perf_recipes.errors import ConfigError
from perf_recipes.logs import Line, Verdict, read_lines, split_prefix

LINES = ["first é", "", "  third"]
TEXT = "\n".join(LINES) + "\n"
FORMS = {
    "plain": TEXT.encode(),
    "no last newline": TEXT[:-1].encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "gzip of utf-16": gzip.compress(TEXT.encode("utf-16")),
    "colours": TEXT.replace("first", "\x1b[1;32mfirst\x1b[0m\x1b(B").encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_lines(tmp_path, form):
    (tmp_path / "log").write_bytes(FORMS[form])
    assert list(read_lines(tmp_path / "log")) == LINES


def test_lines_across_blocks_are_those_of_split(tmp_path):
    rng = random.Random(0)
    lines = [f"{n}" + "é" * rng.choice([0, 90, 5000, 70_000, 600_000]) for n in range(40)]
    (tmp_path / "log").write_text("\r\n".join(lines), encoding="utf-8")
    assert list(read_lines(tmp_path / "log")) == [line[: 1 << 16] for line in lines]


def test_a_huge_line_is_not_held(tmp_path):
    (tmp_path / "log").write_bytes(b"x" * 30_000_000 + b"\nend")
    tracemalloc.start()
    lines = list(read_lines(tmp_path / "log", longest=10))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert lines == ["x" * 10, "end"]
    assert peak < 5_000_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (random.Random(0).randbytes(9000), "is not text"),
        (gzip.compress(b"a\n" * 99)[:-9], "truncated"),
        (None, "No such"),
    ],
    ids=["binary", "cut gzip", "missing"],
)
def test_what_cannot_be_read_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "log").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        list(read_lines(tmp_path / "log"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("   1:  iteration 5", Line(" iteration 5", rank=1)),
        ("[1,12]<stderr>:oops", Line("oops", rank=12)),
        ("3: [default7]:[rank31]: Traceback", Line(" Traceback", rank=31, local_rank=7)),
        ("[pod/w-0/node] 2025-04-01T10:00:00.12Z x", Line("x", host="w-0", time="2025-04-01T10:00:00.12Z")),
        ("node01: using world size: 16", Line("using world size: 16", host="node01")),
        *((text, Line(text)) for text in ("srun: error: x", "10:49:15 x", " [2024-09-03 15:54:54] x", "n1:25:25 [0]")),
    ],
)
def test_prefixes(line, expected):
    assert split_prefix(line) == expected


def test_a_whole_gets_the_worst_verdict_of_its_parts():
    assert Verdict.worst([Verdict.INCOMPLETE, Verdict.FAILED, Verdict.PASSED]) == "FAILED"
    assert Verdict.worst([Verdict.PASSED, Verdict.INCOMPLETE]) == Verdict.worst([]) == "INCOMPLETE"
