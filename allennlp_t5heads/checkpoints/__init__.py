"""Reading, writing and converting checkpoints and archives."""
