"""The native engine: C that runs whole stacks, and the Python that checks sizes and calls it."""
