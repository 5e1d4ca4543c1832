"""DreamBooth training on Lightning."""

from lit_dreambooth import _moved

__version__ = "0.2.0"

_moved.install()
