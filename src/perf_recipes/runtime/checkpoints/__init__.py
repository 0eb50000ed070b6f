"""Saving and resuming. `store` and `compatibility` need no torch."""
