"""From what the user typed to the module, the data and the trainer. Only this package knows a config."""
