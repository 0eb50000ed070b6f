"""Qwen3 recipes for H100."""
