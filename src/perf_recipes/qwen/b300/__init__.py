"""Qwen3 recipes for B300."""
