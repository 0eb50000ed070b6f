"""The weights that a rank starts from."""

from support.runs import trainer


def initial_weights(ranks, cfg):
    with trainer(cfg, ranks=ranks) as started:
        return {name: weight.detach().numpy().copy() for name, weight in started.model[0].module.named_parameters()}
