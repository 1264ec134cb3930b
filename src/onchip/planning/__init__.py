"""What a run would need on a TPU, found by compiling for it."""
