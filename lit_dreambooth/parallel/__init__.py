"""Thin subclasses of Lightning's strategies, the `sync` modes, and what they cost."""
