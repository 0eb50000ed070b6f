"""The part of the runner that a branch may edit."""
