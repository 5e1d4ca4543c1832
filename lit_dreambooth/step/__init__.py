"""One optimizer step: its passes, CUDA graphs, compiling, and the update."""
