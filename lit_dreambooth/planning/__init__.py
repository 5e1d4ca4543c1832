"""The memory and cost models, the planner, and its advice."""
