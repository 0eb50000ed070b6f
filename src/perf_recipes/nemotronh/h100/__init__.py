"""Nemotron recipes for H100."""
