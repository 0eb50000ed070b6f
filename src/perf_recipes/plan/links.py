"""What each exchange between GPUs moves, over NVLink and over the network.

Ranks are in Megatron-Core's order: tensor, context, data, pipeline; and for experts, tensor, expert, data, pipeline.
"""

import math

from perf_recipes.config import ConfigContainer, expert_tensor_parallel_size
from perf_recipes.plan.hardware import Hardware
from perf_recipes.plan.work import Work


class Links:
    """The collectives of one config on one system."""

    def __init__(self, cfg: ConfigContainer, hardware: Hardware) -> None:
        self.cfg, self.hardware = cfg, hardware

    def ring(self, kind: str, size: int, stride: int, whole_bytes: float, calls: float = 1) -> Work:
        """All-gathers or reduce-scatters. Between domains, a ring uses the network port of each of its members."""
        if size <= 1:
            return Work()
        near = self._near(size, stride)
        inside = whole_bytes * (1 - 1 / size) / self.hardware.nvlink
        outside = whole_bytes * (1 - near / size) / (near * self.hardware.network)
        link = "network" if outside > inside else "nvlink"
        return Work({f"{kind}.{link}": calls * max(inside, outside), f"{kind}.calls": calls * math.log2(size)})

    def all_to_all(self, kind: str, size: int, stride: int, own_bytes: float, calls: float) -> Work:
        """Each rank sends an equal part of `own_bytes` to every other."""
        near = self._near(size, stride)
        return self._sent(kind, own_bytes * (near - 1) / size, own_bytes * (1 - near / size), calls, size)

    def neighbour(self, kind: str, size: int, stride: int, sent_bytes: float, calls: float) -> Work:
        """Sends to the next rank of a group. The slowest hop sets the pace."""
        inside = self._near(size, stride) == size
        return self._sent(kind, sent_bytes * inside, sent_bytes * (not inside), calls, min(size, 2))

    def token_exchange(self, own_bytes: float) -> Work:
        """Dispatch and combine, forward and backward, of tokens that take `own_bytes` before they are routed."""
        model, split = self.cfg.model, expert_tensor_parallel_size(self.cfg)
        ranks, choices = model.expert_model_parallel_size, model.moe_router_topk
        if model.moe_token_dispatcher_type == "allgather":
            return self.ring("ep", ranks * split, 1, own_bytes * ranks * split, 4)
        gathered = self.ring("ep", split, 1, own_bytes * choices * split, 4)
        if model.moe_token_dispatcher_type == "alltoall":
            return gathered.add(self.all_to_all("ep", ranks, split, own_bytes * choices, 4))
        # The dedicated libraries send a token once to each rank, and once to each other domain, that it is routed to.
        # They run on a few multiprocessors, through which a rank's own tokens pass as well.
        domains = ranks / self._near(ranks, split)
        reached = _reached(domains, choices)
        if model.moe_router_group_topk and model.moe_router_num_groups:
            reached = min(reached, model.moe_router_group_topk * max(domains / model.moe_router_num_groups, 1))
        inside, outside = _reached(ranks, choices), reached * (1 - 1 / domains)
        return gathered.add(self._sent("ep", own_bytes * inside, own_bytes * outside, 4, ranks))

    def _near(self, size: int, stride: int) -> int:
        return self.hardware.neighbours(size, stride, self.cfg.target.num_gpus)

    def _sent(self, kind: str, inside: float, outside: float, calls: float, size: int) -> Work:
        if size <= 1:
            return Work()
        return Work(
            {
                f"{kind}.nvlink": calls * inside / self.hardware.nvlink,
                f"{kind}.network": calls * outside / self.hardware.network,
                f"{kind}.calls": calls * math.log2(size),
            }
        )


def _reached(places: float, choices: int) -> float:
    """The expected number of different places among random choices."""
    return places * (1 - (1 - 1 / places) ** choices)
