import itertools
import random

import pytest
from support.nccl_logs import SHARED, fabric_json, nccl_log, needs_shared

from perf_recipes.fabric import check_logs


def campaign(folder, nodes, is_bad, rng):
    """A log for each pair. A bad one is slow, fails or hangs."""
    for a, b in itertools.combinations(nodes, 2):
        fault = rng.choice(["slow", "slow", "fails", "hangs"]) if is_bad(a, b) else None
        rate = 24 * rng.uniform(0.95, 1.05) * (rng.uniform(0.1, 0.7) if fault == "slow" else 1)
        text = nccl_log({16: round(rate, 2)}, hosts=(a, b), each=1, collective="sendrecv")
        if fault in ("fails", "hangs"):
            text = text[: text.index("#       size")] + f"{a}: Test NCCL failure c.cu:1 'x'\n" * (fault == "fails")
        (folder / f"{a}+{b}.log").write_text(text)
    return check_logs([folder])


@pytest.mark.parametrize("seed", range(25))
def test_injected_nodes_are_found_and_no_others(tmp_path, seed):
    rng = random.Random(seed)
    nodes = [f"n{index}" for index in range(rng.randint(4, 12))]
    bad = set(rng.sample(nodes, rng.randint(0, (len(nodes) - 1) // 3)))
    report = campaign(tmp_path, nodes, lambda *pair: bad & set(pair), rng)
    assert (report.pairs.suspects, report.pairs.splits) == (sorted(bad), [])
    assert (report.result == "PASSED") == (not bad)


def test_a_node_that_is_bad_only_mostly_is_found(tmp_path):
    report = campaign(tmp_path, "abcdefghi", lambda a, b: a == "a" and b > "c", random.Random(0))
    assert report.pairs.suspects == ["a"]


def test_a_split_network_blames_no_node(tmp_path):
    report = campaign(tmp_path, "abcdefgh", lambda a, b: a <= "b" < b, random.Random(0))
    assert (report.pairs.suspects, report.pairs.splits) == ([], [[list("ab"), list("cdefgh")]])


def test_one_bad_path_blames_no_node(tmp_path):
    report = campaign(tmp_path, "abcde", lambda *pair: pair == ("b", "d"), random.Random(1))
    assert report.result != "PASSED"
    assert report.pairs.suspects == []
    assert "b+d" in report.reasons[0]


@needs_shared
def test_the_real_table(capsys):
    """The expected sets were read off the table's matrices by eye. Its source does not name the faulty nodes."""
    status, report = fabric_json(capsys, "check", SHARED / "contracts" / "logs" / "pairwise-17-nodes.csv")
    statuses = [run["status"] for run in report["runs"]]
    assert (status, len(statuses), statuses.count("failed"), statuses.count("truncated")) == (1, 810, 29, 5)
    assert (report["suspects"], report["unreliable"]) == (["node03"], ["node08", "node16"])
    ((_, second),) = report["splits"]
    assert second == [f"node{number:02}" for number in (5, 7, 8, 10, 11, 13, 14, 15)]
