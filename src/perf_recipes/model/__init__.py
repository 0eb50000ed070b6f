"""The one description of the model, over which counts, memory, time, traffic and checks are sums. It needs no torch."""
