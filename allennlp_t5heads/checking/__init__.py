"""Whether this installation computes what transformers does, on this device."""
