"""Whether pipeline ranks that were rehearsed apart would have met: a mismatch on a cluster is a hang."""

import itertools

from perf_recipes.config import ConfigContainer
from perf_recipes.rehearsal.ledger import Transfer
from perf_recipes.rehearsal.sampling import stage_of


def between(cfg: ConfigContainer, transfers: list[Transfer], direction: str, stage: int) -> list[tuple[str, int]]:
    """The group and size of each of a rank's sends to, or receives from, a pipeline stage, in order."""
    return [(t.group, t.bytes) for t in transfers if t.direction == direction and stage_of(cfg, t.peer) == stage]


def compare(cfg: ConfigContainer, by_stage: dict[int, list[Transfer]]) -> tuple[list[tuple[int, int]], list[str]]:
    """The pairs of stages that exchange something and agree, and a sentence for each direction that does not."""
    talking, faulty, faults = set(), set(), []
    for sender, receiver in itertools.permutations(by_stage, 2):
        sent = between(cfg, by_stage[sender], "send", receiver)
        received = between(cfg, by_stage[receiver], "recv", sender)
        pair = (min(sender, receiver), max(sender, receiver))
        if sent:
            talking.add(pair)
        for number, (send, receive) in enumerate(itertools.zip_longest(sent, received), start=1):
            if send != receive:
                faulty.add(pair)
                faults.append(
                    f"The job would hang: as message {number}, pipeline stage {sender} sends {_describe(send)} and "
                    f"stage {receiver} waits for {_describe(receive)}."
                )
                break
    return sorted(talking - faulty), faults


def _describe(message: tuple[str, int] | None) -> str:
    return "nothing" if message is None else f"{message[1]:,} bytes in the {message[0]} group"
