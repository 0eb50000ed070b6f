"""Kimi recipes for H100."""
