"""`lit-dreambooth vertex`: prints a Vertex AI custom job's spec."""

import json
import logging
import os
from typing import Any

from lit_dreambooth import storage
from lit_dreambooth.cli import portable
from lit_dreambooth.cli.elsewhere import build_for
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.clusters import hardware
from lit_dreambooth.clusters.vertex import job_spec, ram_bytes, tpu_chips
from lit_dreambooth.doctor import submitting
from lit_dreambooth.errors import UserError
from lit_dreambooth.planning import cards
from lit_dreambooth.storage import shipped
from lit_dreambooth.weights import outlines

log = logging.getLogger(__name__)


def _check(parsed: DreamBoothCLI, machine: dict[str, Any], gpus: int) -> None:
    """Only the job can read its buckets, so the images and the output are not checked."""
    card = cards.find(machine["acceleratorType"]) if gpus else None
    nodes = parsed.config.trainer.num_nodes
    meant = submitting.hardware_of(card, gpus or 1, nodes, ram_bytes(machine["machineType"]), on_gpus=bool(gpus))
    trainer = build_for(parsed, meant)
    models = [location for _, location in trainer.module.spec.locations()] + [trainer.settings.samples.base or ""]
    if any(storage.is_url(location) or location.startswith("/gcs/") for location in models):
        log.warning("The job was not checked, since its model lies in a bucket.")
    elif submitting.can_see_base(trainer):
        submitting.check(trainer, meant, ["batch"])


def main(argv: list[str]) -> None:
    parsed = DreamBoothCLI(argv, "vertex")
    asked = parsed.config.trainer
    values = parsed.changed(leave_out=("slurm.", "vertex."))
    gpus = tpus = 0
    if asked.accelerator in ("tpu", "xla"):
        if asked.strategy not in ("auto", "xla", "single_xla"):
            raise UserError("On TPUs, XLA spreads the work over the chips. Set trainer.strategy to auto.")
        takes_all = str(asked.devices) in ("auto", "-1")
        tpus = (tpu_chips(parsed.config.vertex.machine_type) or 1) if takes_all else hardware.count(asked.devices)
    elif asked.accelerator != "cpu":
        gpus = hardware.count(asked.devices)
    trainer = parsed.build_elsewhere()
    data = trainer.data
    base = trainer.module.base
    spec = job_spec(trainer.settings.vertex, asked.num_nodes, gpus, values, tpus)
    keys = portable.signed(values)
    if keys:
        raise UserError(
            f"{keys[0]} holds a secret, which all who see the job could read. Leave it out, or use gs:// URLs."
        )
    sources = [data.instance_data, *(subject.instance_data for subject in data.subjects or [])]
    if not any(sources):
        raise UserError("No images are named. Set data.instance_data to a gs:// URL.")
    places = [*sources, data.class_data]
    if os.path.exists(base):  # Any other base is a name on the hub, which the job can download.
        places.append(base)
    for place in filter(None, places):
        if not (storage.is_url(place) or place.startswith(("/gcs/", shipped.DEMO_PREFIX))):
            raise UserError(f"The job cannot see {place}. Copy it to a bucket: gs://BUCKET/... or /gcs/BUCKET/...")
    if outlines.is_gated(base) and not trainer.settings.vertex.hf_token_file:
        raise UserError(
            f"{base} is gated, and the job would have no token. Put yours in a file in a bucket that only you and the "
            "job can read, and set vertex.hf_token_file to it."
        )
    _check(parsed, spec["workerPoolSpecs"][0]["machineSpec"], gpus)
    print(json.dumps(spec, indent=2))
    log.info("Submit it: gcloud ai custom-jobs create --region REGION --display-name NAME --config THIS_FILE")
