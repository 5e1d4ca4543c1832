"""From an image's bytes to the pixels that the user sees."""
