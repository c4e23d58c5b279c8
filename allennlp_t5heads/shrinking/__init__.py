"""A smaller model that the original teaches. docs/surgery.md has the method."""
