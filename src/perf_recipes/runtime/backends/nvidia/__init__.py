"""The NVIDIA backend: Transformer Engine, the token dispatchers and CUDA graphs, under unpatched Megatron-Core."""
