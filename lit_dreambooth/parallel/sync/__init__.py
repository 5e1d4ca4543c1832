"""The `sync` modes, which send less than whole gradients, and what each costs."""
