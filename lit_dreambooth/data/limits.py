"""The most that the data may hold, and the error for a sample that cannot be used."""

MAX_PIXELS = 268_435_456
"""This is 16,384 squared. The largest phone sensors give 200 million."""
MAX_FILE_BYTES = 512 * 2**20
MAX_CAPTION_CHARACTERS = 20_000
MAX_SIDECAR_BYTES = 4 * 2**20
"""This limits a caption or JSON file beside one image."""
MAX_METADATA_BYTES = 2**30
"""This limits one metadata file, to about five million captions."""
MAX_PARQUET_ROWS = 20_000_000
MAX_SHARD_TEXT_BYTES = 512 * 2**20
"""This limits all caption and JSON files in one shard, which are held in memory until its end."""
MAX_INDEX_BYTES = 16 * 2**30
"""This limits the index of a pack, to about fifty million images."""
MAX_LISTING_BYTES = 256 * 2**20
"""This limits a web server's page for one folder."""
MAX_SHARDS = 1_000_000
MAX_PATTERN_CHARACTERS = 100_000
MAX_EXPANDED_CHARACTERS = 500_000_000
"""This limits a pattern's length times the number of its shards."""
MAX_EPOCH_IMAGES = 200_000_000
"""This counts repeats too. An epoch's order is held in memory."""
MAX_REFERENCES = 10
"""One result has at most so many."""


class BadSample(Exception):
    """One image cannot be used. The message is the reason; whoever catches it knows the file's name."""


def check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise BadSample(f"{what} is {size / 2**20:,.0f} MiB, above the limit of {limit // 2**20:,} MiB")
