"""Ending a run on purpose, and naming the cause when it ends otherwise."""
