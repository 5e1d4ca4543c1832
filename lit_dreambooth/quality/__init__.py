"""Sampling, and the grids that show what a run has learned."""
