"""DreamBooth training on Lightning."""

__version__ = "0.1.0"
