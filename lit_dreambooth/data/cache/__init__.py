"""Latents and text embeddings on disk."""
