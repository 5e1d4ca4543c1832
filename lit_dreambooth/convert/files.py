"""Tells the given files apart by their content, follows their references, and joins them into one config."""

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from lit_dreambooth.convert import (
    ai_toolkit,
    checking,
    diffusers_scripts,
    environment,
    kohya,
    kohya_gui,
    launcher,
    one_trainer,
    shared,
    shell,
    simple_tuner,
    syntax,
)
from lit_dreambooth.convert.draft import Draft
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.sources import captions
from lit_dreambooth.errors import UserError

KINDS = (
    "the command or the settings of diffusers' scripts, kohya's sd-scripts, kohya_ss, musubi-tuner, ai-toolkit, "
    "OneTrainer or SimpleTuner, an accelerate YAML, or a job's variables"
)
LARGEST_BYTES = 1_000_000
_ACCELERATE_KEYS = {"distributed_type", "num_processes", "compute_environment"}
_KOHYA_LAUNCH_OPTIONS = ("deepspeed", "zero_stage", "offload_optimizer_device", "offload_param_device")
"""kohya takes these among its training options, but they choose the strategy."""


def _text(name: str) -> str:
    try:
        with sys.stdin.buffer if name == "-" else open(name, "rb") as file:
            data = file.read(LARGEST_BYTES + 1)
        if len(data) > LARGEST_BYTES:
            raise UserError(f"{name} is too large for a file of settings. Give {KINDS}.")
        return captions.decode(data, name)
    except OSError as error:
        raise UserError(f"Cannot read {name} ({error.strerror}). Give {KINDS}; - reads a pasted command.") from None
    except BadSample as error:
        raise UserError(f"{error}. Give {KINDS}.") from None


@dataclass
class Sources:
    draft: Draft = field(default_factory=Draft)
    accelerate: dict[str, Any] | None = None
    launch_flags: dict[str, Any] = field(default_factory=dict)
    script: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    kohya_settings: dict[str, Any] | None = None
    data_set: dict[str, Any] | None = None
    variables: dict[str, str] = field(default_factory=dict)
    job: dict[str, Any] | None = None
    """This is ai-toolkit's."""
    one_trainer: dict[str, Any] | None = None
    simple_tuner: dict[str, Any] | None = None
    listed_data: list[Any] | None = None
    """These are OneTrainer's concepts, or SimpleTuner's data backends."""
    lycoris: dict[str, Any] | None = None
    references: list[tuple[str, str, Path]] = field(default_factory=list)
    """A reference is the attribute that a named file would fill, its name, and the folder of the file that names it."""
    written: dict[str, str] = field(default_factory=dict)
    """These are the texts of the files that a given script writes, by their paths."""

    def _once(self, attribute: str, value: Any, name: str) -> None:
        if getattr(self, attribute):
            raise UserError(f"{name} holds a second set of the same kind of settings. Convert one run at a time.")
        setattr(self, attribute, value)

    def _refer(self, options: dict[str, Any], option: str, attribute: str, name: str) -> None:
        target = options.pop(option, None)
        if target and isinstance(target, str):
            self.references.append((attribute, target, Path(name).parent))
            self.draft.skip(option, "it names another file of settings")

    def read(self, name: str) -> None:
        self._read_text(syntax.without_fence(_text(name)), name, name)

    def _read_text(self, text: str, name: str, title: str) -> None:
        form = syntax.format_of(text, name)
        if form == "shell":
            self._read_shell(shell.ShellScript.read(text, name), name)
        elif form == "TOML":
            self._read_toml(syntax.parse(text, form, title), name)
        else:
            self._read_mapping(syntax.parse(text, form, title), name)

    def _read_mapping(self, settings: Any, name: str) -> None:
        if isinstance(settings, list):
            return self._once("listed_data", settings, name)
        found = (
            {str(key).removeprefix("--"): value for key, value in settings.items()}
            if isinstance(settings, dict)
            else {}
        )
        if ai_toolkit.is_job(found):
            self._once("job", found, name)
        elif simple_tuner.MARK in found:
            self._once("simple_tuner", found, name)
            self._refer(found, "data_backend_config", "listed_data", name)
            self._refer(found, "lycoris_config", "lycoris", name)
        elif one_trainer.MARKS & found.keys():
            self._once("one_trainer", found, name)
            if not found.get("concepts"):
                self._refer(dict(found), "concept_file_name", "listed_data", name)
        elif kohya_gui.MARKS & found.keys():
            script, self.options, self.launch_flags = kohya_gui.command(found, self.draft)
            self._once("script", script, name)
            self._refer(self.options, "dataset_config", "data_set", name)
        elif _ACCELERATE_KEYS & found.keys():
            self._once("accelerate", launcher.flatten(found), name)
        elif "datasets" in found:
            self._once("data_set", found, name)
        elif "algo" in found:
            self._once("lycoris", found, name)
        else:
            raise UserError(f"{name} is no config of a trainer that is known here. Give {KINDS}.")

    def _read_toml(self, settings: dict[str, Any], name: str) -> None:
        if "datasets" in settings:
            return self._once("data_set", settings, name)
        flat = launcher.flatten({key: value for key, value in settings.items() if value != {}})
        if simple_tuner.MARK in flat:
            return self._read_mapping(flat, name)
        if not flat:
            raise UserError(f"{name} holds no settings. Give {KINDS}.")
        self._once("kohya_settings", flat, name)
        self._refer(flat, "dataset_config", "data_set", name)

    def _read_shell(self, script: shell.ShellScript, name: str) -> None:
        known = (*diffusers_scripts.DEFAULTS, *kohya.SCRIPTS)
        others = []
        for words in script.commands:
            files = [PureWindowsPath(word).name for word in words]
            place = next((n for n, file in enumerate(files) if file in known), None)
            if place is None or not any(word.startswith("--") for word in words[place:]):
                others += [file for file in files if file.endswith(".py")]
                continue
            self._once("script", files[place], name)
            self.launch_flags = shell.options(words[:place])
            self.options = shell.options(words[place + 1 :])
            if "accelerate" in files:
                self.launch_flags["accelerate"] = True
            if "CUDA_VISIBLE_DEVICES" in script.variables:
                self.launch_flags["CUDA_VISIBLE_DEVICES"] = script.variables["CUDA_VISIBLE_DEVICES"]
            self._refer(self.launch_flags, "config_file", "accelerate", name)
            self._refer(self.options, "config_file", "kohya_settings", name)
            self._refer(self.options, "dataset_config", "data_set", name)
            unknown = [f"--{key}" for key, value in self.options.items() if re.search(shell.EXPANSION, str(value))]
            if unknown:
                self.draft.to_do.append(f"fill in what only the shell knows: the values of {', '.join(unknown)}.")
        self.written |= script.written
        configs = [path for path in script.written if Path(path).suffix.lower() in syntax.FORMATS]
        if configs and not self.script:  # ai-toolkit, OneTrainer and SimpleTuner have all their settings in files.
            for path in configs:
                self._read_written(path)
            if self.job or self.one_trainer or self.simple_tuner or not others:
                return
        for path in configs:
            # accelerate reads this one where its command names no other.
            is_default = path.endswith("accelerate/default_config.yaml")
            if is_default and not any(attribute == "accelerate" for attribute, _, _ in self.references):
                self.references.append(("accelerate", path, Path(name).parent))
        if script.variables.keys() & {"MODEL_FAMILY", "DATALOADER_CONFIG"} and not self.script:
            raise UserError(f"{name} is SimpleTuner's older config.env, which is not read. Give its config.json.")
        if script.variables.keys() & {"MODEL_NAME", "INSTANCE_PROMPT"} and not others and not self.script:
            self.variables = script.variables
        elif not self.script:
            problem = f"calls {others[0]}, which is not known here" if others else "holds no training command"
            raise UserError(f"{name} {problem}. The known scripts are {', '.join(known)}.")

    def _read_written(self, path: str) -> None:
        text = self.written.pop(path)  # It is read once, even if it names itself.
        self._read_text(text, path, f"the here-document for {path}")
        unknown = dict.fromkeys(re.findall(shell.EXPANSION, re.sub(r"(?m)^\s*#.*", "", text)))
        if unknown:
            self.draft.to_do.append(f"fill in what only the shell knows: {', '.join(unknown)} in {path}.")

    def _follow_references(self) -> None:
        for attribute, target, folder in self.references:  # Reading one may add another.
            if getattr(self, attribute) is not None:
                continue
            file_name = PureWindowsPath(target).name
            # The script may have changed its folder between writing a file and naming it.
            written = [
                path for path in (target, *self.written) if path in self.written and Path(path).name == file_name
            ]
            if written:
                self._read_written(written[0])
                continue
            candidates = [Path(target).expanduser(), folder / file_name]
            candidates = [
                folder / target,
                *candidates,
                folder.absolute().parent / target,
                folder.absolute().parent / file_name,
            ]
            found = [path for path in candidates if os.path.isfile(path)]
            if found:
                self.read(str(found[0]))
            elif (
                not self.one_trainer
            ):  # Each of its configs names a file of concepts, which a shared one comes without.
                raise UserError(f"{target} is named, but is not here. Give that file too, or remove the option.")

    def config(self) -> str:
        self._follow_references()
        draft = self.draft
        training = {**(self.kohya_settings or {}), **self.options}
        launch = {**(self.accelerate or {}), **self.launch_flags}
        for name in _KOHYA_LAUNCH_OPTIONS:
            if name in training:
                launch[name] = training.pop(name)
        is_transformer = str(self.script).endswith(("_sd3.py", "_flux.py", "sd3_train.py", "flux_train.py"))
        suits_pipeline = is_transformer and not training.get("train_text_encoder")
        processes = launcher.convert(launch, draft, suits_pipeline)
        is_diffusers = self.script in diffusers_scripts.DEFAULTS
        is_kohya = self.kohya_settings or self.data_set or (self.script and not is_diffusers)
        if sum(map(bool, (self.job, self.one_trainer, self.simple_tuner, self.variables, is_diffusers, is_kohya))) > 1:
            raise UserError("These files are for two different trainers. Convert one run at a time.")
        if self.job:
            ai_toolkit.convert(self.job, draft)
        elif self.one_trainer:
            one_trainer.convert(self.one_trainer, self.listed_data, draft)
        elif self.simple_tuner:
            simple_tuner.convert(self.simple_tuner, self.listed_data or [], self.lycoris, draft, processes)
        elif self.listed_data is not None or self.lycoris:
            raise UserError("This is only a part of OneTrainer's or SimpleTuner's settings. Give its main config too.")
        elif is_diffusers:
            diffusers_scripts.convert(str(self.script), training, draft, processes)
        elif training or self.data_set:
            kohya.convert(training, self.data_set, draft, processes, self.script)
        elif self.variables:
            environment.convert(self.variables, draft, processes)
        sends_all_gradients = draft.get("trainer.num_nodes") and not draft.get("model.lora_rank")
        if suits_pipeline and sends_all_gradients and draft.get("trainer.strategy") != "pipeline":
            draft.notes.append(launcher.OFFER_PIPELINE)
        shared.distilled_base(draft)
        checking.check(draft)
        return draft.text()
