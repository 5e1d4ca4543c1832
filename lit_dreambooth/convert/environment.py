"""The variables with which DreamBooth containers are set up. They stand for train_dreambooth.py's options."""

from collections.abc import Mapping

from lit_dreambooth.convert import diffusers_scripts
from lit_dreambooth.convert.draft import Draft
from lit_dreambooth.storage.secrecy import is_secret

OPTIONS = {
    "MODEL_NAME": "pretrained_model_name_or_path",
    "GCS_INPUT_DIR": "instance_data_dir",
    "INSTANCE_DIR": "instance_data_dir",
    "CLASS_DIR": "class_data_dir",
    "GCS_OUTPUT_DIR": "output_dir",
    "BATCH_SIZE": "train_batch_size",
}


def convert(variables: Mapping[str, str], draft: Draft, processes: int) -> None:
    names = {OPTIONS.get(name, name.lower()): name for name, value in variables.items() if not is_secret(name, value)}
    settings: dict[str, object] = {option: variables[name] for option, name in names.items()}
    if "class_prompt" in settings:
        settings.setdefault("with_prior_preservation", True)
    for name in variables.keys() - names.values():
        draft.skip(name, "a secret is never copied. Keep it in the job's environment")
    diffusers_scripts.convert("train_dreambooth.py", settings, draft, processes)

    def renamed(words: str) -> str:
        for option, name in names.items():
            words = words.replace(f"--{option}", name)
        return words.replace("--with_prior_preservation, ", "")

    draft.values = {key: (value, renamed(source)) for key, (value, source) in draft.values.items()}
    for skipped in (*draft.not_needed.values(), *draft.not_supported.values()):
        skipped[:] = map(renamed, skipped)
