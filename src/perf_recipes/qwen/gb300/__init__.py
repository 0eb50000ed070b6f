"""Qwen3 recipes for GB300."""
