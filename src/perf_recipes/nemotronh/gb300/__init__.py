"""Nemotron recipes for GB300."""
