"""Qwen3 recipes for B200."""
