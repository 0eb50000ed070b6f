"""Every key alone, and random pairs of keys, against Megatron-Core's config objects. Run it all with `make key-sweep`.

What `check` accepts must not raise there. What it refuses as impossible must raise there, or else in a rehearsal.
"""

import os
import random
import shlex
from collections import defaultdict
from unittest import mock

from perf_recipes.config.megatron import foreign_settings
from perf_recipes.rehearsal.processes import run_in_rehearsal
from support import differential
from support.command_lines import DEEPSEEK_MX, SUPER
from support.key_values import KEYS, values
from support.mistakes import H100

RECIPES = [
    H100,
    DEEPSEEK_MX,
    SUPER,
    "qwen3_30b_a3b_pretrain_16gpu_h100_fp8cs",
    "gpt_oss_120b_pretrain_64gpu_gb200_bf16",
    "llama3_70b_pretrain_64gpu_gb300_nvfp4",
]


def singles(keys=KEYS):
    return [shlex.join([recipe, f"{key}={value}"]) for recipe in RECIPES for key in keys for value in values(key)]


def pairs(count, seed, keys=KEYS):
    rng, lines = random.Random(seed), {}
    while len(lines) < count:
        words = [f"{key}={rng.choice(values(key))}" for key in rng.sample(keys, 2)]
        lines[shlex.join([rng.choice(RECIPES), *words])] = None
    return list(lines)


def _config_errors(_cfg, backend, _ledger, configs):
    """It calls what the loop calls, and not what `check` asks."""
    from perf_recipes.runtime import megatron_config

    errors = []
    for cfg in configs:
        try:
            with mock.patch.dict(os.environ, {name: str(value) for name, value in cfg.env_vars.items()}):
                megatron_config.transformer_config(
                    cfg, **type(backend)(cfg, backend.ranks, backend.device).model_settings()
                )
                megatron_config.ddp_config(cfg).finalize()
                megatron_config.optimizer_config(cfg).validate()
            errors.append(None)
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}")
    return errors


def config_errors(configs):
    """What the config objects of each raise, if anything. They must share a warm process."""
    return run_in_rehearsal(configs[0], 0, _config_errors, configs) if configs else []


def sweep(lines, at_once=2):
    """The cases that `check` accepts or calls impossible, each with its `failure`."""
    groups, found = defaultdict(list), []
    for case in differential.resolved_cases(lines):
        groups[case.process].append(case)
    for group in groups.values():
        judged = differential.judged(group)
        for case, error in zip(judged, config_errors([case.cfg for case in judged]), strict=True):
            case.failure = error
        differential.rehearse_cases([case for case in judged if case.rules and not case.failure], at_once)
        found += judged
    return found


def asked(found):
    return sum(bool(foreign_settings(case.cfg)) for case in found)
