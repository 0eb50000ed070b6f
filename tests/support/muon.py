"""Muon's steps seen from inside a rank, and the same update written plainly."""

import torch

from support.runs import trainer
from support.same_weights import set_weights

# Jordan et al. 2024; then the two last steps of DeepSeek-V4's report.
_JORDAN = (3.4445, -4.7750, 2.0315)
COEFFICIENTS = {"simple": [_JORDAN] * 5, "deepseekv4": [_JORDAN] * 8 + [(2.0, -1.5, 0.5)] * 2}


def steps(ranks, cfg):
    """The first weights, then each step's gradients and weights, by name. They are arrays, to cross processes."""
    with trainer(cfg, "cpu", ranks) as started:
        set_weights(started)
        named = dict(started.model[0].module.named_parameters())

        def snapshot(part):
            return {name: part(weight).detach().float().numpy().copy() for name, weight in named.items()}

        first, history = snapshot(lambda weight: weight), []
        for _ in started.steps():
            gradients = snapshot(lambda weight: weight.main_grad)
            with started.gather.completed():
                history.append((gradients, snapshot(lambda weight: weight)))
        return first, history


def orthogonalized(matrix, coefficients):
    """Newton-Schulz applies an odd polynomial to each singular value, so this does that, with no iteration on X."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm().clamp_min(1e-7), full_matrices=False)
    for a, b, c in coefficients:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


def plain_update(cfg, first, gradients):
    """One matrix after a step with each gradient, at a constant learning rate, in FP64."""
    weight, beta, rate = torch.tensor(first).double(), cfg.optimizer.muon_momentum, cfg.optimizer.lr
    momentum = torch.zeros_like(weight)
    for gradient in map(torch.tensor, gradients):
        momentum = beta * momentum + (1 - beta) * gradient
        direction = beta * momentum + (1 - beta) * gradient if cfg.optimizer.muon_nesterov else momentum
        update = orthogonalized(direction, COEFFICIENTS[cfg.optimizer.muon_coefficient_type])
        weight = weight * (1 - rate * cfg.scheduler.start_weight_decay) - rate * max(weight.shape) ** 0.5 * update
    return weight.numpy()
