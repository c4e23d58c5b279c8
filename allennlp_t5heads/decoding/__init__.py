"""The prepared decoder, and the one search that runs on it."""
