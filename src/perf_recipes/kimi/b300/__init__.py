"""Kimi recipes for B300."""
