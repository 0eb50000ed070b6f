"""Training on Megatron-Core. Importing this package loads nothing heavy; its modules need torch."""
