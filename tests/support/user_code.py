"""Callbacks and forward steps such as a user would write, and a run with them on several ranks."""

import os

import numpy as np
import torch

from perf_recipes.errors import TrainingError
from perf_recipes.resolve import Resolution, derive
from perf_recipes.runtime import forward_step, train
from perf_recipes.runtime.checkpoints import store


def run(cfg, out, **arguments):
    return train(derive(Resolution(cfg.copy())), out, **arguments)


def on_rank(ranks, cfg, out, arguments):
    """`arguments` has each rank's. Returns the records, or the error's text, and the callbacks."""
    cfg.target.num_gpus = cfg.target.gpus_per_node = ranks.world_size
    place = {"RANK": ranks.rank, "LOCAL_RANK": ranks.rank, "MASTER_PORT": ranks.rendezvous[1]}
    sizes = {"WORLD_SIZE": ranks.world_size, "LOCAL_WORLD_SIZE": ranks.world_size, "CUDA_VISIBLE_DEVICES": ""}
    os.environ.update({name: str(value) for name, value in (place | sizes).items()})
    try:
        return run(cfg, out, **arguments[ranks.rank]), arguments[ranks.rank].get("callbacks")
    except TrainingError as error:
        return str(error), None


def samples(count, seed=0, length=17, vocab_size=256):
    return np.random.default_rng(seed).integers(vocab_size, size=(count, length))


class Journal:
    """Notes each call, and stops or fails at one. It is no subclass of Callback."""

    def __init__(self, stop_at=None, fail_at=None):
        self.calls, self.losses, self.stop_at, self.fail_at = [], {}, stop_at, fail_at

    def _note(self, hook, context):
        self.calls.append((hook, context.step))
        if self.calls[-1] == self.stop_at:
            context.stop()
        if self.calls[-1] == self.fail_at:
            raise KeyError("no such metric")

    def on_train_start(self, context):
        self._note("start", context)

    def on_train_step_end(self, context):
        assert context.record.step == context.step
        self._note("step", context)

    def on_eval_end(self, context):
        self.losses[context.step] = context.validation_loss
        self._note("eval", context)

    def on_checkpoint_save(self, context):
        assert store.read_manifest(store.find(context.checkpoint_path)).step == context.step
        self._note("save", context)

    def on_train_end(self, context):
        self._note("end", context)


def mean_loss_step(data_iterator, model):
    """Megatron's older form, with nothing to report."""
    batch = next(data_iterator)
    return model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"]), lambda out: (out.mean(), {})


def doubling_step(data_iterator, model):
    """Wraps the default, and reports as Megatron-LM does: a sum and a count."""
    output, loss_func = forward_step(data_iterator, model)

    def doubled(output):
        total, tokens, _ = loss_func(output)
        pair = torch.stack([total.detach(), tokens])
        return 2 * total, tokens, {"lm loss": pair, "doubled": 2 * total.detach() / tokens}

    return output, doubled
