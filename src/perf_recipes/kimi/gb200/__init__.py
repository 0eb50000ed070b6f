"""Kimi recipes for GB200."""
