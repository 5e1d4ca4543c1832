"""One side job each."""

from lightning.pytorch import Callback

from lit_dreambooth.callbacks.checkpoints import Checkpoints
from lit_dreambooth.callbacks.finish import Finish
from lit_dreambooth.callbacks.loggers import Loggers
from lit_dreambooth.callbacks.metrics_file import MetricsFile
from lit_dreambooth.callbacks.nan_watch import NanWatch
from lit_dreambooth.callbacks.progress import ProgressBar
from lit_dreambooth.callbacks.rank_watch import RankWatch
from lit_dreambooth.callbacks.report_page import ReportPage
from lit_dreambooth.callbacks.run_callback import EpochEnd
from lit_dreambooth.callbacks.samples import SampleGrids
from lit_dreambooth.callbacks.setup import Setup
from lit_dreambooth.callbacks.step_log import StepLog
from lit_dreambooth.callbacks.throughput import Throughput
from lit_dreambooth.callbacks.users_parts import UsersParts
from lit_dreambooth.callbacks.validation import Validation
from lit_dreambooth.callbacks.wandb_run import WandbRun
from lit_dreambooth.job.run_trainer import RunTrainer


def for_run(trainer: RunTrainer) -> list[Callback]:
    """Gives a run's callbacks in the order in which they must be called. They come after the user's."""
    setup = Setup(trainer)
    steps = StepLog(trainer)
    metrics = MetricsFile(trainer)
    nans = NanWatch(trainer)
    speed = Throughput(trainer, steps)
    bar = ProgressBar(trainer)
    steps.readers += [metrics.read, nans.read, speed.read, bar.read]
    checkpoints = Checkpoints(trainer, setup, steps, metrics, nans, speed)
    grids = SampleGrids(trainer, steps, checkpoints)
    scores = Validation(trainer, steps, metrics, checkpoints)
    page = ReportPage(trainer, steps, grids, scores)
    finish = Finish(trainer, checkpoints, grids, scores, speed, bar)
    starting = [RankWatch(trainer), setup, UsersParts(trainer), Loggers(trainer), WandbRun(trainer)]
    return [*starting, metrics, steps, grids, scores, bar, checkpoints, page, finish, EpochEnd()]
