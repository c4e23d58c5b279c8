"""The encoder-decoder: layers, positions and the `T5Module` subclasses."""
