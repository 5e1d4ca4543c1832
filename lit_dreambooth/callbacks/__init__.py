"""One side job each."""

from lightning.pytorch import Callback

from lit_dreambooth.callbacks.checkpoints import Checkpoints
from lit_dreambooth.callbacks.finish import Finish
from lit_dreambooth.callbacks.metrics_file import MetricsFile
from lit_dreambooth.callbacks.nan_watch import NanWatch
from lit_dreambooth.callbacks.progress import ProgressBar
from lit_dreambooth.callbacks.rank_watch import RankWatch
from lit_dreambooth.callbacks.samples import SampleGrids
from lit_dreambooth.callbacks.setup import Setup
from lit_dreambooth.callbacks.step_log import StepLog
from lit_dreambooth.callbacks.throughput import Throughput
from lit_dreambooth.callbacks.validation import Validation
from lit_dreambooth.callbacks.wandb_run import WandbRun
from lit_dreambooth.job import Job


def for_job(job: Job) -> list[Callback]:
    """In the order in which they must be called."""
    setup, steps = Setup(job), StepLog(job)
    metrics, nans, speed, bar = MetricsFile(job), NanWatch(job), Throughput(job), ProgressBar(job)
    steps.readers += [metrics.read, nans.read, speed.read, bar.read]
    grids = SampleGrids(job, steps)
    checkpoints = Checkpoints(job, setup, steps, metrics, nans, speed)
    scores = Validation(job, steps, metrics, checkpoints)
    finish = Finish(job, checkpoints, grids, scores, speed, bar)
    return [RankWatch(job), setup, WandbRun(job), metrics, steps, grids, scores, bar, checkpoints, finish]
