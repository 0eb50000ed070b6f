"""Qwen3 recipes for GB200."""
