"""The most that one sample may hold, and the error for a sample that cannot be used."""

MAX_PIXELS = 268_435_456
"""16,384 squared. The largest phone sensors give 200 million."""
MAX_FILE_BYTES = 512 * 2**20
MAX_CAPTION_CHARACTERS = 20_000
MAX_SIDECAR_BYTES = 4 * 2**20
"""A caption or JSON file beside one image."""
MAX_REPEATS = 10_000


class BadSample(Exception):
    """One image cannot be used. The message is the reason; whoever catches it knows the file's name."""


def check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise BadSample(f"{what} is {size / 2**20:,.0f} MiB, above the limit of {limit // 2**20} MiB")
