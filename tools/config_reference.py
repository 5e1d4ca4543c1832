"""Writes docs/config.md from the text that `lit-dreambooth fit --help` shows."""

import json
import re
from pathlib import Path

from lit_dreambooth.cli.arguments.parser import make_parser
from lit_dreambooth.job import options
from lit_dreambooth.settings import trainer

PAGE = Path(__file__).parent.parent / "docs" / "config.md"
HEAD = """# Config reference

A setting comes from the last of these that has it: its default, the environment, each `--config FILE`, and each
`--key value`, the last two in the order given. The variable for `data.instance_data` is
`LIT_DREAMBOOTH_DATA__INSTANCE_DATA`. A shipped config can be named from any folder: `--config sd15-lora`. Values
chosen for a `null` are printed at the start and written to the run's `config.yaml`.

Exit status: 0 done; 2 bad input or config; 75 stopped by a signal, with nothing lost; 1 any other failure.
`LIT_DREAMBOOTH_DEBUG=1` shows tracebacks and the libraries' own messages.

`python tools/config_reference.py` writes this page.
"""
TRAINER = """
## trainer

These are Lightning's own keys. Those not named here, such as `logger`, `callbacks` and `max_time`, work as there: see
[Lightning's own parts](extending.md#lightnings-own-parts). [Scaling](scaling.md) explains the strategies.

| key | default | meaning |
|---|---|---|
""" + "".join(f"| `{name}` | `{default}` | {text} |\n" for name, (default, text) in trainer.COMMON_KEYS.items())


def page() -> str:
    parser = make_parser("fit")
    defaults, sections = parser.get_defaults(), {}
    helps = {action.dest: action.help for action in parser._actions}
    for key, default in defaults.items():
        section, _, name = key.rpartition(".")
        if section != "trainer":
            text = re.sub(r"\s+", " ", helps[key] or "").replace("%%", "%").replace("|", "\\|")
            sections.setdefault(section or "The run", []).append(f"| `{name}` | `{json.dumps(default)}` | {text} |")
    table = "\n\n| key | default | meaning |\n|---|---|---|\n"
    parts = [f"\n## {section}{table}" + "\n".join(rows) + "\n" for section, rows in sections.items()]
    refused = ", ".join(f"`{key}`" for key in options.REFUSED_TRAINER_KEYS)
    return "".join([HEAD, *parts, TRAINER, f"\nThese are refused, with the key to use instead: {refused}.\n"])


if __name__ == "__main__":
    PAGE.write_text(page())
