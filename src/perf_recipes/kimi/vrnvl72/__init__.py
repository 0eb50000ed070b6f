"""Kimi recipes for Vera Rubin NVL72."""
