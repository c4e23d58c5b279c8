"""The encoder-decoder: its blocks, stacks and positions."""
