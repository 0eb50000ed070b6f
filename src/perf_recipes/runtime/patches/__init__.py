"""Every change that the portable backend makes to Megatron-Core.

The NVIDIA backend runs it unpatched, apart from `muon_import` and, while it is profiled, `schedule_marks`.
"""
