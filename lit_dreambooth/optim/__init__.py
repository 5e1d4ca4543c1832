"""Optimizers, schedules and the moving average, with their state."""
