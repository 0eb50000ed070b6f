"""Megatron-Bridge's `pretrain`, on a GPU or in a rehearsal. Importing this module imports Bridge."""

import contextlib
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

from comparison import peer

peer.load()

from megatron.bridge.models.deepseek import deepseek_v4_step  # noqa: E402
from megatron.bridge.training import gpt_step, pretrain, train  # noqa: E402
from megatron.bridge.training.callbacks import CallbackManager  # noqa: E402
from megatron.bridge.training.train import checkpoint_and_decide_exit  # noqa: E402

# What has no part in the GPU's work, and cannot be done here.
_SKIPPED = (
    "megatron.bridge.training.initialize.compile_helpers",  # Megatron-Core's wheel has them compiled
    "megatron.core.pipeline_parallel.utils.set_ideal_affinity_for_current_gpu",
    "megatron.bridge.training.train.get_tensor_shapes_adjust_fn_for_distillation",  # ModelOpt's; None unless distilling
    "megatron.bridge.training.pretrain._cleanup_after_pretrain_failure",
)


def run(config: Any, after_step: Callable[[], None], **events: Callable[[Any], object]) -> None:
    """`after_step` comes after all that a step does, its log too. `events` are Bridge's own callbacks, by name."""

    def decide_exit(*args: Any, **kwargs: Any) -> bool:
        leave = checkpoint_and_decide_exit(*args, **kwargs)
        after_step()
        return leave

    callbacks = CallbackManager()
    for name, callback in events.items():
        callbacks.register(name, callback)
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        for name in _SKIPPED:
            stack.enter_context(mock.patch(name, return_value=None))
        stack.enter_context(mock.patch.object(train, "checkpoint_and_decide_exit", decide_exit))
        # It passes a padding mask for this class of dataset alone, whose rows end with one token of padding.
        stack.enter_context(mock.patch.object(deepseek_v4_step, "FixedTHDMockDatasetConfig", ()))
        pretrain.logger.disabled = True  # the caller gets any error
        step = deepseek_v4_step if getattr(config.model, "sequence_packing_scheduler", None) else gpt_step
        pretrain.pretrain(config, step.forward_step, callbacks=callbacks)
