"""Nemotron recipes for Vera Rubin NVL72."""
