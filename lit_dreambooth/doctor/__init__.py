"""What `doctor` finds out about a job, with no weights loaded."""
