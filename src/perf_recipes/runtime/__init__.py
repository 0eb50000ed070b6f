"""Training on Megatron-Core. Importing this package does not load torch; `train` does, once all is checked."""

from perf_recipes.errors import RunStopped
from perf_recipes.runtime.callbacks import Callback, CallbackContext
from perf_recipes.runtime.forward import forward_step
from perf_recipes.runtime.preflight import choose_backend
from perf_recipes.runtime.record import StepRecord
from perf_recipes.runtime.run import train

__all__ = ["Callback", "CallbackContext", "RunStopped", "StepRecord", "choose_backend", "forward_step", "train"]
