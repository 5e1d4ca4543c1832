"""What FSDP and DeepSpeed have in common."""

from typing import ClassVar

from lit_dreambooth.parallel.strategy import Parallel


class Sharded(Parallel):
    """It exchanges all through a pass, partly beside the arithmetic, so no stopwatch can say what that costs.

    The run's log takes the time by which its passes are slower than unsharded ones.
    """

    shards_optimizer: ClassVar[bool] = True
    equal_passes = True
