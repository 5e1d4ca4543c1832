"""From what the user typed, in files, flags and variables, to a config. Nothing here imports torch.

`layers` finds each key that was set, `values` reads it by its type, and `reader` keeps the last of each. jsonargparse
has the defaults and the help, and stacks, checks and builds whatever names a class.
"""
