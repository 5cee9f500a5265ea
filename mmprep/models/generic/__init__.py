"""The generic family: what the checkpoint's own processor does, learnt by asking it."""
