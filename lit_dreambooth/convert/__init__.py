"""Other trainers' settings in, our config out. Files are read as text, and never run."""
