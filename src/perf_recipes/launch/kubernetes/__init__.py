"""Manifests: their parts, their checks and their text."""
