"""Nemotron recipes for B300."""
