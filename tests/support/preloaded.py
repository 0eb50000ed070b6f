"""What the warm process imports once, for every job that is forked from it."""

import gc
import logging

import torch.distributed.run  # noqa: F401

import perf_recipes.cli.run_script
import perf_recipes.runtime.supervision  # noqa: F401

logging.root.setLevel(logging.WARNING)  # a real run keeps megatron.training from lowering it
gc.freeze()  # or each fork's first collection would walk, and so copy, all that is imported
