"""Token files in Megatron's indexed format: making them, and what can be known about them without torch."""
