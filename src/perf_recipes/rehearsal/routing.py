"""Where tokens go. No router computes anything in a rehearsal, so every expert gets an even share."""

from dataclasses import dataclass

from perf_recipes.config import ConfigContainer, expert_tensor_parallel_size


@dataclass(slots=True)
class Routing:
    """The facts of the config that decide how many tokens an expert gets."""

    experts: int = 0
    topk: int = 0
    copies: int = 1
    """Tensor-parallel ranks of one expert, each of which needs the token."""
    multiple: int = 1
    """What the router pads each expert's count to."""
    gathered_for: int = 0
    """Under the allgather dispatcher, a rank's own experts, whose tokens it picks from those of its whole group."""

    def follow(self, cfg: ConfigContainer, multiple: int) -> None:
        """Take the facts from `cfg`."""
        self.experts, self.topk = cfg.model.num_moe_experts or 0, cfg.model.moe_router_topk
        self.copies, self.multiple = expert_tensor_parallel_size(cfg), multiple
        gathers = cfg.model.moe_token_dispatcher_type == "allgather"
        self.gathered_for = gathers * self.experts // cfg.model.expert_model_parallel_size


ROUTING = Routing()


def even_shares(total: int, parts: int, multiple: int | None = None) -> list[int]:
    """Split `total` as evenly as can be, then round each part up to `multiple`."""
    shares = [(part + 1) * total // parts - part * total // parts for part in range(parts)]
    return [share + -share % (multiple or 1) for share in shares]
