"""Search, and the packed weights that make it fast."""
