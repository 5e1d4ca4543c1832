"""Compares a job with the run that it is to go on with, and refuses one that would train something else."""

import hashlib
import json
import logging
import shlex
from typing import Any

from lit_dreambooth import storage
from lit_dreambooth.errors import UserError
from lit_dreambooth.job import identity, places
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.model.memory_plan import AUTO
from lit_dreambooth.quality.choosing import split_choice
from lit_dreambooth.run import Run, changes, config_paths, migrations, saved_config
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.run.record import UNKNOWN
from lit_dreambooth.storage.secrecy import without_secrets
from lit_dreambooth.weights.loras.existing import find_files
from lit_dreambooth.weights.source import file_digest

log = logging.getLogger(__name__)

MOST_MARKS = 2000
"""A checkpoint notes each image of a set up to this size, so that a resume can name what has changed."""


class Comparison:
    """Each method notes facts for the job's checkpoints, and compares them with the saved ones. Call on all ranks.

    A fact that the saved checkpoint lacks is not compared.
    """

    def __init__(self, trainer: RunTrainer, saved: Checkpoint | None, earlier: saved_config.Values | None) -> None:
        """`earlier` is the config that is saved in the run's folder."""
        self.trainer = trainer
        self.saved = saved
        self.earlier = saved_config.dotted(earlier or {})
        self.noted: dict[str, Any] = {}
        """These are the saved checkpoint's facts."""
        if saved:
            self.noted = migrations.upgraded_manifest(saved.manifest, self.earlier, self._digest_of_lora)
        self.facts: dict[str, Any] = {}
        self._began_from: str | None = None
        self._differences: list[tuple[str, str]] = []
        """`accept_changes` would go on with these. Each is worded for a refusal, and for the record."""
        trainer.changes = self.facts["changes"] = list(self.noted.get("changes", ()))

    def refusal(self, what: str, instead: str = "put it back", can_fork: bool = True) -> UserError:
        place = places.another_output_dir(self.trainer.run)
        fork = f" To start that from this one's weights, also add --start_from {shlex.quote(self.trainer.run.name)}."
        return UserError(
            f"{what}. To go on with that run, {instead}. For a new run, add --output_dir {place}."
            + (fork if self.saved and can_fork else "")
        )

    def settle_differences(self) -> None:
        """Refuses all that has been found to differ at once, or else records it."""
        found, self._differences = self._differences, []
        if not found:
            return
        assert self.saved is not None
        if not self.trainer.settings.accept_changes:
            kept = "put it back, or add --accept_changes to keep its step count and its optimizer's state"
            raise self.refusal(". ".join(refused for refused, _ in found), kept)
        what = [recorded for _, recorded in found]
        self.trainer.changes.append({"step": self.saved.step, "what": what})
        log.info(f"Changed:  after step {self.saved.step:,}, {'; '.join(what)}")

    def _digest_of_lora(self, location: str | None) -> str | None:
        if not location:
            return None
        return self.trainer.parallel.ranks.first(lambda: " ".join(map(file_digest, find_files(location)))) or None

    def _note(self, name: str, digest: str, difference: str, detail: str = "", can_accept: bool = False) -> None:
        self.facts[name] = digest
        if self.noted.get(name, digest) == digest:
            return
        said = f"{difference} from those that the run in {self.trainer.run.name} was trained with"
        said += f": {detail}" if detail else ""
        if not can_accept:
            raise self.refusal(said)
        self._differences.append((said, detail or difference[0].lower() + difference[1:]))

    def lora_init(self) -> None:
        """A checkpoint holds all that came from the file, so the file may be gone, and the key null."""
        given = self.trainer.module.lora_init
        now = self.facts["lora_init"] = self._digest_of_lora(given)
        if not self.saved:
            return
        place = self.earlier.get("model.lora_init")
        then = self.facts["lora_init"] = self.noted.get("lora_init")
        had_none = "lora_init" in self.noted and then is None and place is None
        if given and (had_none or (now and then and now != then)):
            began = "none" if had_none else "another LoRA"
            raise self.refusal(
                f"model.lora_init is {given}, but the run in {self.trainer.run.name} began from {began}",
                "set it to null",
                can_fork=False,
            )
        if not now and (given or place):
            log.info(f"The run began from model.lora_init {place or given}, and its checkpoint holds all of that.")
            self._began_from = place or given

    def origin(self) -> None:
        """As with lora_init, the run that was started from may be gone, and the key null."""
        trainer = self.trainer
        then = self.facts["start_from"] = self.noted.get("start_from") if self.saved else trainer.origin
        trainer.origin = then
        given = trainer.settings.start_from
        if not (self.saved and given):
            return
        location, which = split_choice(given)
        is_same_run = then and then["run"] == Run(location, "start_from").location
        if not (then and is_same_run and which in ("last", "best", str(then["step"]))):
            began = f"{then['run']}:{then['step']}" if then else "no other run"
            raise self.refusal(
                f"start_from is {storage.redact(given)}, but the run in {trainer.run.name} began from {began}",
                "set it to null",
                can_fork=False,
            )

    def config_to_save(self) -> saved_config.Values:
        """Gives the job's config, which goes on naming the LoRA that the run began from."""
        values = identity.config_of(self.trainer) | {"accept_changes": False}
        if self._began_from:
            values = saved_config.updated(values, {"model.lora_init": self._began_from})
        if origin := self.facts["start_from"]:
            values["start_from"] = f"{origin['run']}:{origin['step']}"
        return saved_config.for_saving(values)

    def keys(self) -> None:
        """A key that is newer than the run must have its default, which is what the run was trained with."""
        trainer = self.trainer
        self.facts["config"] = json.loads(json.dumps(identity.identity(trainer)))
        if not self.saved:
            return
        trained_with = self.noted["config"]
        chosen = identity.chosen(trainer)
        for key, now in self.facts["config"].items():
            if key in trained_with:
                then = without_secrets(trained_with[key], key)
                if then is None and now is not None and (hint := identity.type_of(trainer, key)):
                    then = migrations.in_place_of_null(hint, identity.default_of(trainer, key))
            elif key.startswith("data.subjects[") and not self.noted["lists_subjects"]:
                then = self._saved_for_subject(key, now)
            else:
                then = now if key in chosen else json.loads(json.dumps(identity.default_of(trainer, key)))
            if now != then:
                shown = [json.dumps(value, ensure_ascii=False) for value in (now, then)]
                said = f"{key} is {shown[0]}, but the run in {trainer.run.name} was trained with {shown[1]}"
                if key in identity.FIXED_KEYS and not (key == "model.ema_decay" and now and then):
                    unfit = ", which --accept_changes cannot change" if trainer.settings.accept_changes else ""
                    raise self.refusal(said + unfit)
                self._differences.append((said, f"{key} went from {shown[1]} to {shown[0]}"))

    def _saved_for_subject(self, key: str, now: Any) -> Any:
        """Another number of subjects shows as other instance images."""
        number, name = key.removeprefix("data.subjects[").split("].")
        subjects = self.earlier.get("data.subjects") or []
        if int(number) >= len(subjects):
            return now
        then = subjects[int(number)].get(name, identity.default_of(self.trainer, key))
        return now if isinstance(now, str) and storage.redact(now) == then else then

    def instance_images(self) -> None:
        data = self.trainer.data
        now = self.facts["instance_files"] = data.instances.marks() if len(data.instances) <= MOST_MARKS else None
        then = self.noted.get("instance_files")
        detail = changes.in_short(changes.between(then, now)) if then and now else ""
        self._note("instance_data", data.instances_fingerprint, "The instance images or captions differ", detail, True)

    def base(self) -> None:
        family = self.trainer.module.family
        parts = (family.models, (*family.text_encoders.values(), "scheduler"))
        digests = self.trainer.parallel.ranks.each(lambda: tuple(family.source.digest(*some) for some in parts))
        if len(set(digests)) > 1:
            raise UserError("model.base is not the same model on every node. Copy the same files to each.")
        weights, others = digests[0]
        given = [f"model.{name}" for name in ("base", "vae", "text_encoders") if getattr(self.trainer.module, name)]
        self._note("base", weights, f"The weights of {' or '.join(given)} differ")
        source = "model.base_config" if self.trainer.module.base_config else "model.base"
        self._note("base_config", others, f"The scheduler or tokenizer files of {source} differ")
        self.facts["family"] = family.name
        if self.noted.get("family", family.name) != family.name:
            cause = f"model.base is taken for {family.name}, but the run was trained on {self.noted['family']}"
            raise self.refusal(cause, "set model.base_config to a pipeline of that", can_fork=False)
        self._frozen_loras()

    def _frozen_loras(self) -> None:
        loras = self.trainer.module.spec.frozen_loras
        now = self.facts["frozen_lora"] = loras and self.trainer.parallel.ranks.first(loras.digest)
        if self.saved and self.noted.get("frozen_lora") != now:
            raise self.refusal(
                f"The LoRAs of model.frozen_lora differ from those that the run in {self.trainer.run.name} was "
                "trained with"
            )

    def given_class_images(self) -> None:
        """Needs no weights, so it can tell only where none are left to generate."""
        if not self.trainer.data.class_images_lacking:
            self._note(
                "class_data", self.trainer.data.classes.fingerprint(), "The images in class_data differ", "", True
            )

    def all_class_images(self) -> None:
        """Call once they are generated."""
        data = self.trainer.data
        has_folder = bool(data.class_data) or any(one.class_data for one in data.subjects or [])
        self.facts |= {"data": data.fingerprint, "class_data": data.classes.fingerprint(), "has_class_data": has_folder}
        is_accepted = self.trainer.changes != list(self.noted.get("changes", ()))
        if self.saved and self.noted["data"] != data.fingerprint and not is_accepted:
            if has_folder or self.noted["has_class_data"] or not data.class_images_lacking:
                said = f"The class images (class_data) differ from those that {self.trainer.run.name} was trained with"
                self._differences.append((said, "the class images differ"))
                return self.settle_differences()
            log.warning(
                "The class images were generated anew and differ a little, as they do on other hardware. "
                "Set data.class_data to keep them with the run."
            )

    def inputs_digest(self) -> str:
        """Identifies the files that are trained on. Call after `base`."""
        digests = [self.facts[name] for name in ("lora_init", "instance_data", "base")]
        digests += filter(None, [self.facts["frozen_lora"]])
        return hashlib.sha256(json.dumps(digests).encode()).hexdigest()

    def is_same_job(self) -> bool:
        """Says whether the run in the folder trained the same, where no checkpoint tells. Call after `base`."""
        if not self.earlier:
            return False
        now = {key: value for key, value in self.facts["config"].items() if "[" not in key}
        noted = self.trainer.run.record.training
        if noted in (None, UNKNOWN):
            config = identity.config_of(self.trainer)
            for key in ("model.base", "model.lora_init", "data.instance_data"):
                now[key] = config_paths.absolute(key, saved_config.get(config, key))
        elif noted != self.inputs_digest():
            return False
        then = {key: self.earlier.get(key, value) for key, value in now.items()}
        then |= {key: now[key] for key, value in then.items() if value == AUTO}
        subjects = [key for key in self.facts["config"] if "[" in key]
        now |= {key: self.facts["config"][key] for key in subjects}
        then |= {key: self._saved_for_subject(key, now[key]) for key in subjects}
        return now == then

    def adjustments(self, finished_steps: int | None) -> None:
        """Says what changes the model a little, and that a run must be able to change: its hardware and its length."""
        trainer = self.trainer
        now = self.facts["adjustable"] = identity.adjustable(trainer)
        now["trainer.max_steps"] = trainer.max_steps
        if not self.saved or self.saved.step >= trainer.max_steps:
            return
        then = self.noted["adjustable"]
        for key in identity.ADJUSTABLE_KEYS:
            if then.get(key) not in (None, now[key]):
                log.warning(
                    f"{key} is {now[key]}, but was {then[key]} up to step {self.saved.step:,}. The run goes on, and "
                    "can end with a slightly different model."
                )
        length = then.get("trainer.max_steps")
        length = length if length and length > 0 else finished_steps
        if length and length != trainer.max_steps:
            self._say_rate_change(self.saved.step, length)

    def _say_rate_change(self, step: int, old_length: int) -> None:
        model = self.trainer.module
        length = self.trainer.max_steps
        schedule = model.spec.schedule_choice
        if not schedule.depends_on_length or (step <= model.warmup_steps and not model.warmup_share):
            return

        def rate(at: int, total: int) -> float:
            return float(model.resolved()["learning_rate"] * schedule.factor(at, total))

        log.warning(
            f"trainer.max_steps was {old_length:,} and is now {length:,}, and the {schedule.name} schedule is laid "
            f"over the new length: the learning rate jumps from {rate(step - 1, old_length):.3g} to "
            f"{rate(step, length):.3g}. For the model of a run that had {length:,} steps from the start, add "
            f"--output_dir {places.another_output_dir(self.trainer.run)}."
        )
