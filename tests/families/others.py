"""A family that uses the part of the contract that `Ovis` does without."""

from lit_dreambooth.families.renamed_format import RenamedFormat
from tests.families.ovis import Ovis


class OvisWithOriginalNames(Ovis):
    """It also reads and writes single files and kohya's LoRAs, under names that are made up."""

    def make_original_format(self):
        return RenamedFormat(self, {"^x_embedder": "img_in", "to_q": "qkv", "to_k": "qkv", "to_v": "qkv"})
