"""One launch of a run: its Trainer class, its keys, the places that it reads and writes, and its origin."""
