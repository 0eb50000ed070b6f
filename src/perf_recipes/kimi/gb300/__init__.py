"""Kimi recipes for GB300."""
