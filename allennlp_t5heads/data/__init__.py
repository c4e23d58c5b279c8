"""Data files, the dataset reader and tokenizers."""
