"""`prepare`: from a folder of photos to a folder that trains."""
