"""Losses, the optimiser, checkpoints of a run and their averaging."""
