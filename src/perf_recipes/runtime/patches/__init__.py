"""Every change that the portable backend makes to Megatron-Core.

The NVIDIA backend runs it unpatched, apart from `muon_import`.
"""
