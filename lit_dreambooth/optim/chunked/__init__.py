"""The libraries' optimizers as a GPU wants them: many tensors in each operator, and no number read on the host."""
