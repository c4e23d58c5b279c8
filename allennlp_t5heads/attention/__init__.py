"""The attention base class and its variants."""
