"""Hundreds of ranks, as threads around one real store whose traffic is counted."""

from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from perf_recipes.runtime.faults.messages import name_ranks
from perf_recipes.runtime.faults.roll_call import RollCall


class CountingStore:
    def __init__(self):
        self.store, self.fetched = dist.HashStore(), []

    def get(self, key):
        self.fetched.append(len(value := self.store.get(key)))
        return value

    def __getattr__(self, name):
        return getattr(self.store, name)


def call_from_all(size, silent, busy):
    store = CountingStore()
    ranks = {rank: RollCall(store, rank, size, 0.2, 2.0) for rank in range(size) if rank not in silent}
    for rank, part in ranks.items():
        part.answer(0, waiting=rank not in busy, place=f"step_of_{rank} (trainer.py:70)")
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(RollCall.call, ranks.values())), sum(store.fetched)


def test_every_caller_learns_who_is_silent_and_who_is_busy():
    rolls, _ = call_from_all(40, silent=set(range(20, 31)), busy={7})
    assert len(set(map(repr, rolls))) == 1
    roll = rolls[0]
    assert (roll.busy, roll.num_busy, roll.place) == ([7], 1, "step_of_7 (trainer.py:70)")
    assert name_ranks(roll.silent, ["n"] * 40, roll.num_silent).endswith("26 (n), 27 (n) and 3 more")


def test_the_bytes_fetched_grow_with_the_ranks_and_not_with_their_square():
    few, many = (call_from_all(size, silent=set(), busy=set(range(size)))[1] for size in (32, 256))
    assert many < 1.2 * few * 256 / 32
