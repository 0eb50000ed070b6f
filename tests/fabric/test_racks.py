"""Pairs of GB200 nodes, of which some share a rack's NVLink and the rest meet over the network."""

import itertools
import random

import pytest
from support.nccl_logs import nccl_log

from perf_recipes.fabric import check_logs

HEALTHY = {"all_reduce": (830, 190), "all_gather": (660, 185), "alltoall": (650, 80)}
"""GB/s for two nodes of four, over NVLink and over the network."""


def campaign(folder, rng, racks, fault=None):
    """The report, and the faulty node. A bad NVLink may leave a node only the network."""
    sizes = [rng.randint(3, 6) for _ in range(racks)] if racks > 1 else [rng.randint(4, 9)]
    names = [f"{number:04x}-gpu" for number in rng.sample(range(1 << 16), sum(sizes))]
    rack = dict(zip(names, (index for index, size in enumerate(sizes) for _ in range(size)), strict=True))
    bad, collective = rng.choice(names), rng.choice(list(HEALTHY))
    (nvlink, network), share = HEALTHY[collective], rng.uniform(0.1, 0.7)
    slow_nvlink = rng.choice([nvlink * share, network])
    for pair in itertools.combinations(sorted(names), 2):
        inside, hit = rack[pair[0]] == rack[pair[1]], bad in pair and fault
        rate = (slow_nvlink if hit == "NVLink" else nvlink) if inside else network * (share if hit == "NIC" else 1)
        rates = {16: round(rate * rng.uniform(0.96, 1.04), 2)}
        text = nccl_log(rates, hosts=pair, each=4, gpu="NVIDIA GB200", collective=collective)
        (folder / "+".join(pair)).write_text(text)
    return check_logs([folder]), bad, sorted(sorted(n for n in names if rack[n] == index) for index in range(racks))


@pytest.mark.parametrize("seed", range(40))
def test_a_healthy_campaign_passes_and_its_racks_are_found(tmp_path, seed):
    report, _, racks = campaign(tmp_path, random.Random(seed), 1 + seed % 4)
    assert (report.result, report.pairs.suspects, report.pairs.domains) == ("PASSED", [], racks)


@pytest.mark.parametrize("seed", range(60))
def test_a_bad_nic_is_named(tmp_path, seed):
    report, bad, _ = campaign(tmp_path, random.Random(seed), 2 + seed % 3, "NIC")
    assert (report.result, report.pairs.suspects) == ("FAILED", [bad])


@pytest.mark.parametrize("seed", range(60))
def test_a_bad_nvlink_is_named(tmp_path, seed):
    report, bad, _ = campaign(tmp_path, random.Random(seed), 1 + seed % 4, "NVLink")
    assert (report.result, report.pairs.suspects) == ("FAILED", [bad])
