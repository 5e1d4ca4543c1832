"""What belongs to the process: its console, its signals, its libraries and its GPU backend."""
