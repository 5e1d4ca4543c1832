"""From files to the tensors of one optimizer step. Nothing here knows a model family."""
