"""Our loop and Megatron-Bridge's, each rehearsed and traced. `against_bridge.py` is the command."""
