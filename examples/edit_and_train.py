"""Edit a recipe, check and plan it for its cluster, then train a small copy on this machine.

python examples/edit_and_train.py [RUN_DIRECTORY]
"""

import sys

from perf_recipes import Callback, CallbackContext, Site, check, launch, plan, train
from perf_recipes.llama import llama3_8b_pretrain_8gpu_h100_bf16_config


class StopBelow(Callback):
    """End the run once the loss is low enough."""

    def __init__(self, loss: float) -> None:
        self.loss = loss

    def on_train_step_end(self, context: CallbackContext) -> None:
        if context.record.loss < self.loss:
            context.stop()


cfg = llama3_8b_pretrain_8gpu_h100_bf16_config()
cfg.train.train_iters = 10_000  # the learning-rate decay follows
cfg.model.tensor_model_parallel_size = 2  # and so does sequence parallelism

check(cfg).raise_errors()
predicted = plan(cfg)
print(f"Predicted on 8 H100s: {predicted.step_s:.1f} s a step, {predicted.memory.peak_allocated_gib:.0f} GiB")
job = launch("slurm", cfg, Site(account="research", partition="batch"))
print(f"The Slurm script has {len(job.text.splitlines())} lines; submit_job(job) would queue it.")

cfg.target.proxy = "local"  # the same kinds of layer, at sizes that train on a laptop
cfg.model.tensor_model_parallel_size = 1  # this is one process
records = train(cfg, out=sys.argv[1] if sys.argv[1:] else None, callbacks=[StopBelow(4.5)])
print(f"The loss fell from {records[0].loss:.2f} to {records[-1].loss:.2f} in {len(records)} steps.")
