"""What is trained, and how it is updated and saved."""
