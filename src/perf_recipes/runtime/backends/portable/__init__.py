"""Kernels in plain PyTorch, for CPUs and for CUDA GPUs without Transformer Engine."""
