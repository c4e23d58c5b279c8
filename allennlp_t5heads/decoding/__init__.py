"""The searches, the scheduler that runs many at once, and the two runners beneath it."""
