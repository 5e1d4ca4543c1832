"""The size of `four_bits`' blocks, for the cost model, which must not wait for torch's import."""

BLOCK = 64
SCALE_BYTES = 2
BYTES_PER_NUMBER = (BLOCK // 2 + SCALE_BYTES) / BLOCK
