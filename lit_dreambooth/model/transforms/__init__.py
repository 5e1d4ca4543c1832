"""What is done to a network to make it smaller or faster."""
