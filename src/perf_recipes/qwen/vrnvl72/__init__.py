"""Qwen3 recipes for Vera Rubin NVL72."""
