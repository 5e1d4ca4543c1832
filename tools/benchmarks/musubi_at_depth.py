"""Runs musubi-tuner's FLUX.2 trainer on a klein of another depth, since it takes a model's sizes from its name.

python tools/benchmarks/musubi_at_depth.py SIZES_AS_JSON ARGUMENTS...
"""

import json
import sys

from musubi_tuner import flux_2_train_network
from musubi_tuner.flux_2 import flux2_utils

if __name__ == "__main__":
    vars(flux2_utils.FLUX2_MODEL_INFO["klein-base-4b"].params).update(json.loads(sys.argv.pop(1)))
    flux_2_train_network.main()
