"""Steps with QK clipping, seen from inside a rank."""

from support.runs import trainer
from support.same_weights import set_weights


def steps(ranks, cfg, count):
    """The records, and the attention's weights after the last."""
    with trainer(cfg, "cpu", ranks) as started:
        set_weights(started)
        records = [started.step() for _ in range(count)]
        with started.gather.completed():
            weights = {
                name: weight.detach().float().numpy().copy()
                for name, weight in started.model[0].named_parameters()
                if "self_attention" in name
            }
        return records, weights
