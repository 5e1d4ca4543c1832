"""What would spoil a run, from what the models have found in its photos."""

import base64
from collections.abc import Sequence

import numpy as np

from lit_dreambooth.data.images import flaws
from lit_dreambooth.prepare.notes import Note

LEAST_SUBJECT_SIDE = 200
LEAST_SUBJECT_SHARE = 0.03
"""A subject is too small if its longer side has fewer pixels, or its box a smaller share of the crop."""
FEWEST_TO_COMPARE = 4
LEAST_LIKENESS = 0.55
"""Another subject's likeness to the photos is under this share of the usual one."""


def packed(embedding: np.ndarray) -> str:
    return base64.b64encode(embedding.astype(np.float16).tobytes()).decode()


def likenesses(notes: Sequence[Note]) -> dict[str, float]:
    """Gives each subject's median cosine with the others, as a share of the median photo's."""
    seen = {note.key: np.frombuffer(base64.b64decode(note.embedding), np.float16) for note in notes if note.embedding}
    if len(seen) < FEWEST_TO_COMPARE:
        return {}
    vectors = np.stack(list(seen.values())).astype(np.float32)
    medians = np.array([np.median(np.delete(vectors @ vector, place)) for place, vector in enumerate(vectors)])
    return dict(zip(seen, (medians / max(np.median(medians), 1e-3)).tolist(), strict=True))


def _is_small(note: Note) -> bool:
    assert note.box and note.crop
    (width, height), (whole_width, whole_height) = ((box[2] - box[0], box[3] - box[1]) for box in (note.box, note.crop))
    return max(width, height) < LEAST_SUBJECT_SIDE or width * height < LEAST_SUBJECT_SHARE * whole_width * whole_height


def flaws_of(notes: Sequence[Note], class_name: str) -> dict[str, list[str]]:
    """Gives each photo's flaws in words."""
    keys = [note.key for note in notes]
    found = dict(zip(keys, flaws.find(keys, [one.digest for one in notes], [one.seen for one in notes]), strict=True))
    likeness = likenesses(notes)
    for note in notes:
        own = found[note.key]
        if note.found_by and not note.box:
            own.append(f"no {class_name} was found in it")
        if note.count > 1:
            own.append(f"it shows {note.count} of the class {class_name}, and the clearest is masked")
        if note.box and _is_small(note):
            own.append("the subject is too small")
        if likeness.get(note.key, 1) < LEAST_LIKENESS:
            own.append(f"it seems to show another {class_name} than the other photos")
    return found
