"""The names that a run gives to the ranges in its profiler traces, and by which `report` reads them."""

STEP, MODULE = "step ", "module: "
"""Prefixes: the step's number follows, or the module's path."""
FORWARD, BACKWARD, OPTIMIZER, DATA = "forward", "backward", "optimizer", "data"
PIPELINE_WAIT = "pipeline send or receive"
QUANTIZE = "quantize"
