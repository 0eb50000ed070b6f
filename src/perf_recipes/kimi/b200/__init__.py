"""Kimi recipes for B200."""
