"""A program that was written against release 0.1. It takes the arguments of `fit`, and prints what it finds."""

import argparse
import json
import sys

from lightning.pytorch import Callback

from lit_dreambooth import cli, preflight, trained
from lit_dreambooth.callbacks.metrics_file import MetricsFile
from lit_dreambooth.data.ranks import OneRank


class Watch(Callback):
    def __init__(self):
        self.images = []

    def on_train_batch_end(self, trainer, module, outputs, step, index):
        self.images.append(sum(len(one.keys) for one in step.passes))


argv = sys.argv[1:]
looked_at = cli.DreamBoothCLI(argv).job_elsewhere()
preflight.check(looked_at, 1, 1)
looked_at.index(OneRank())

job = cli.DreamBoothCLI(argv).job()
watch = Watch()
job.trainer.callbacks.append(watch)
grids = []
job.image_readers.append(lambda kind, step, images: grids.append([kind, step]))
cli.train(job)
metrics = next(one for one in job.trainer.callbacks if isinstance(one, MetricsFile))

parser = argparse.ArgumentParser()
trained.add_flags(parser)
opened = trained.Trained.open(parser.parse_args([job.settings.output_dir]), [], "generate")
painted = opened.load(["a thing"]).paint({"a thing": [0]})["a thing"][0]

found = {
    "resolution": [looked_at.config.data.resolution, job.config.data.resolution, job.chosen["data.resolution"]],
    "rate": job.identity()["model.learning_rate"],
    "images": watch.images,
    "grids": grids,
    "steps": [job.trainer.global_step, opened.card.step, metrics.job.trainer.global_step],
    "prompts": job.prompts_to_paint(),
    "same image": painted.tobytes() == job.paint({"a thing": [0]})["a thing"][0].tobytes(),
    "data": cli.build_data(cli.parse_config(argv)).global_batch_size,
}
print(json.dumps(found))
