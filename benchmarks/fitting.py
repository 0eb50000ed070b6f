"""Fitting the step-time model's constants: robust least squares on log errors, drawn towards physical priors."""

import numpy as np

from perf_recipes.plan.pricing import CostModel, step_parts

GPUS = ("a100", "h100", "b200", "b300", "gb200", "gb300", "vrnvl72")
RELEASES = ("26.06", "26.04", "26.02", "25.11", "25.09")
"""Those before the newest, whose factors are 1."""

# The prior, and how far its logarithm may stray.
SHARED = {
    "grouped_experts": (0.8, 0.2),
    "fused_experts": (0.9, 0.2),
    "operands_exposed": (0.5, 0.5),
    "softmax_flops": (300, 0.7),
    "fp8_attention_gain": (1.3, 0.2),
    "hbm": (0.7, 0.2),
    "quantizing_cost": (1, 0.5),
    "split_quantizing_cost": (1.5, 0.5),
    "expert_bias_cost": (2, 0.7),
    "fused_bias_cost": (1, 0.7),
    "buffers_cost": (0.7, 0.5),
    "imbalance": (0.5, 0.3),
    "budgeted_imbalance": (0.1, 0.7),
    "new_shapes_cost": (20, 0.3),
    "drift": (0.1, 1.0),
    "routing_cost": (1, 0.5),
    "kernel_s": (4e-6, 0.7),
    "launch_s.x86": (20e-6, 0.5),
    "launch_s.grace": (25e-6, 0.5),
    "expert_launches_cost": (0.15, 0.4),
    "host_reads_cost": (15, 0.7),
    "nvlink": (0.7, 0.2),
    "network": (0.8, 0.15),
    "congestion": (0.2, 1.0),
    "collective_s": (10e-6, 0.7),
    "dispatch_nvlink": (0.6, 0.3),
    "dispatch_network": (0.7, 0.2),
    "dispatch_s": (20e-6, 0.7),
    "ring_hop_s": (20e-6, 1.0),
    "handover_s": (300e-6, 0.7),
    "host_link": (0.8, 0.15),
    "unhidden.tp": (0.5, 0.7),
    "unhidden.cp": (0.5, 0.7),
    "unhidden.ep": (0.5, 0.7),
    "unhidden.ep_network": (0.5, 0.7),
    "unhidden.pp": (0.3, 0.7),
    "unhidden.dp": (0.3, 0.7),
    "unhidden.offload": (0.1, 0.7),
    "straggling": (0.004, 0.7),
    "step_s": (0.01, 0.7),
}
# The prior, how far all GPUs may stray together, and how far each may from the others; then the GPUs that have it.
PER_GPU = {
    "matmul": (0.7, 0.1, 0.15, GPUS),
    "attention": (0.65, 0.2, 0.15, GPUS),
    "scan": (0.3, 0.5, 0.3, GPUS),
    "fp8cs": (0.95, 0.1, 0.1, GPUS[1:]),
    "fp8mx": (0.9, 0.1, 0.1, GPUS[2:]),
    "nvfp4": (0.75, 0.2, 0.15, GPUS[2:]),
}
RELEASE_STEPS = {"release": 0.02, "moe_release": 0.1}
"""How far a factor may move from one release to the next."""

NOISE = 0.04
_ITERATIONS, _STEP, _LONGEST_MOVE = 25, 1e-4, 0.4
_WEIGHTS = {"26.04": 0.5, "26.02": 0.3, "25.11": 0.15, "25.09": 0.15}
"""Older containers ran recipes that are further from today's, in ways that their tables do not state."""


def _prior():
    """The constants' names, and the mean and covariance of their logarithms."""
    blocks = [([name], value, [[spread**2]]) for name, (value, spread) in SHARED.items()]
    for family, (value, together, apart, gpus) in PER_GPU.items():
        blocks.append(([f"{family}.{gpu}" for gpu in gpus], value, together**2 + apart**2 * np.eye(len(gpus))))
    ages = np.arange(1, len(RELEASES) + 1)
    for family, step in RELEASE_STEPS.items():
        blocks.append(([f"{family}.{name}" for name in RELEASES], 1, step**2 * np.minimum.outer(ages, ages)))
    names = [name for block, _, _ in blocks for name in block]
    covariance = np.zeros((len(names), len(names)))
    for block, _, part in blocks:
        own = slice(names.index(block[0]), names.index(block[-1]) + 1)
        covariance[own, own] = part
    return names, np.log([value for block, value, _ in blocks for _ in block]), covariance


def predict(one, constants):
    """A row's step time."""
    return sum(step_parts(one.workload, CostModel(one.workload.hardware, constants, one.release)).values())


def usable(rows):
    """Megatron-LM's functional tests are not tuned for speed, and a known regression says nothing of the hardware."""
    return [one for one in rows if one.step_s and one.is_tuned]


def fit(rows, left_out=(None,)):
    """For each group in `left_out`, the constants that fit all the other rows. Every fit starts from the priors."""
    names, mean, covariance = _prior()
    precision, size = np.linalg.inv(covariance), len(names)
    weights = np.array([_weights(rows, group) for group in left_out]).reshape(len(left_out), len(rows))
    measured = np.log([one.step_s for one in rows])
    logs = np.tile(mean, (len(left_out), 1))
    nudges = np.vstack([np.zeros(size), _STEP * np.eye(size)])
    for iteration in range(_ITERATIONS if rows else 0):
        # Axes: the fold, then the constant that is nudged. One pass gives every fold's errors and derivatives.
        trial = dict(zip(names, np.exp(logs[:, None, :] + nudges).transpose(2, 0, 1).copy(), strict=True))
        predicted = np.log(np.stack([predict(one, trial) for one in rows], axis=1))
        errors, slopes = predicted[..., 0] - measured, (predicted[..., 1:] - predicted[..., :1]) / _STEP
        scale = NOISE * max(4 - iteration / 2, 2.5)  # Cauchy's loss, which an outlier hardly moves
        weighted = slopes.transpose(0, 2, 1) * (weights / NOISE**2 / (1 + (errors / scale) ** 2))[:, None, :]
        gradient = weighted @ errors[..., None] + precision @ (logs - mean)[..., None]
        move = np.linalg.solve(weighted @ slopes + precision, gradient)[..., 0]
        logs -= move / np.maximum(np.abs(move).max(axis=1, keepdims=True) / _LONGEST_MOVE, 1)
        if np.abs(move).max() < 5e-3:
            break
    return [dict(zip(names, np.exp(fold).tolist(), strict=True)) for fold in logs]


def _weights(rows, left_out):
    """Rows of one model on one GPU err together, so n of them weigh as the root of n."""
    own = [0 if one.group == left_out else _WEIGHTS.get(one.release, 1) / (1 + one.reconstructed) for one in rows]
    totals = {}
    for one, weight in zip(rows, own, strict=True):
        totals[one.group] = totals.get(one.group, 0) + weight
    return [weight / max(totals[one.group], 1) ** 0.5 for one, weight in zip(rows, own, strict=True)]


def held_out(rows, training):
    """Each row's step time, from constants fitted without its model and GPU."""
    groups = list(dict.fromkeys(one.group for one in rows))
    constants = dict(zip(groups, fit(usable(training), groups), strict=True)) if groups else {}
    return [predict(one, constants[one.group]) for one in rows]
