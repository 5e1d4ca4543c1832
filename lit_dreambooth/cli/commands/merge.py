"""`lit-dreambooth merge`: the sum of LoRAs, each at its strength."""

import os
import re

from lit_dreambooth.cli import delivery
from lit_dreambooth.cli.commands import parsers
from lit_dreambooth.errors import UserError
from lit_dreambooth.export import lora_file
from lit_dreambooth.run import Run
from lit_dreambooth.system import console
from lit_dreambooth.weights.opening import open_family

MOST_STRENGTH = 100


def _with_strength(text: str) -> tuple[str, float]:
    found = None if os.path.exists(text) else re.fullmatch(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+))", text)
    if not found:
        return text, 1.0
    if abs(float(found[2])) > MOST_STRENGTH or (Run(found[1]).is_run and found[2].isdigit() and int(found[2]) > 2):
        raise UserError(
            f"{text}: here the number is a strength, such as 0.5, and no step. For a step, give its folder in the "
            f"run's loras/. For such a strength, up to {MOST_STRENGTH}, write {found[2]}.0."
        )
    return found[1], float(found[2])


def main(argv: list[str]) -> None:
    own = parsers.merge().parse_args(argv)
    if len(own.loras) < 2:
        raise UserError("Give two LoRAs or more. `export --lora_scale` bakes a strength into one.")
    locations, strengths = zip(*map(_with_strength, own.loras), strict=True)
    out, name = delivery.file_destination(own.out, own.overwrite, locations)
    credits = delivery.credits_of(own)
    runs = {one: delivery.open_run(one, "last", False, [], own.base) for one in locations if Run(one).is_run}
    family = next((one.model.family for one in runs.values()), None) or (own.base and open_family(own.base))
    if own.format and not family:
        raise UserError("--format needs the names of the model's layers. Add --base MODEL, or leave it out.")
    kind = own.format or "kohya"
    files = [
        delivery.of_run(runs[one], kind) if one in runs else delivery.of_file(one, kind, family) for one in locations
    ]
    whole = lora_file.added([file.scaled(strength) for file, strength in zip(files, strengths, strict=True)])
    whole, said = delivery.adjusted(whole, own.rank)
    delivery.write(out, name, whole, delivery.DTYPES.get(own.dtype), credits)
    console.log.info(" ".join(said) or f"The sum has rank {whole.rank}.")
    print(f"{out.name}/{name}")
