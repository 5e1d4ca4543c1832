"""Which images form each step, in which bucket, and on which rank."""
