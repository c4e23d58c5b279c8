"""The smallest parts of a model: the linear layer, norms, dropout and the packed layout."""
