"""How two sets of images differ, by the marks that checkpoints keep of them."""

Marks = dict[str, list[int]]
SHOWN = 5


def between(then: Marks, now: Marks) -> list[str]:
    changes = [f"{name} is gone" for name in then if name not in now]
    for name, (image, caption) in now.items():
        if name not in then:
            changes.append(f"{name} is new")
        elif image != then[name][0]:
            changes.append(f"{name} is another image")
        elif caption != then[name][1]:
            changes.append(f"the caption of {name} has changed")
    return changes


def in_short(changes: list[str]) -> str:
    more = f", and {len(changes) - SHOWN:,} more" if len(changes) > SHOWN else ""
    return ", ".join(changes[:SHOWN]) + more
