"""A base's files: the hub, single files, the names of their tensors, and models that are built from them."""
