"""What the trainer of a run is, and what its callbacks and checks work out from it."""
