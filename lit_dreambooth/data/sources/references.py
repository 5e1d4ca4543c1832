"""Matching an edit's result with its references, which are the images that it is made from."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Generic, NamedTuple, TypeVar

from lit_dreambooth.data.limits import MAX_REFERENCES, BadSample
from lit_dreambooth.data.sources.naming import split_suffix

T = TypeVar("T")
_BESIDE = re.compile(r"(.+)\.reference(?:_?(\d{1,9}))?", re.IGNORECASE)
_NUMBERED = re.compile(r"(.+)_(\d{1,9})")


class Candidate(NamedTuple, Generic[T]):
    name: str
    number: int | None
    file: T


def named_after(stem: str) -> tuple[str, int | None] | None:
    """Gives the result's stem and the number of a picture like NAME.reference.png or NAME.reference_2.png."""
    found = _BESIDE.fullmatch(stem)
    return found and (found[1], int(found[2]) if found[2] else None)


def member_name(place: int) -> str:
    """A pack has the reference at that place under this name, after its result's stem."""
    return f"reference_{place + 1}"


def in_order(candidates: Sequence[Candidate[T]]) -> list[T]:
    """Sorts one result's references by their numbers. The model tells them apart by their order alone."""
    numbers = [candidate.number for candidate in candidates]
    if len(candidates) > 1 and (None in numbers or len(set(numbers)) < len(numbers)):
        names = " and ".join(sorted(candidate.name for candidate in candidates))
        raise BadSample(f"its references {names} have no clear order; keep one, or give each a number of its own")
    return [candidate.file for candidate in sorted(candidates, key=lambda candidate: candidate.number or 0)]


def check_count(count: int) -> None:
    if count > MAX_REFERENCES:
        raise BadSample(f"it has {count} references, above the limit of {MAX_REFERENCES}")


class ReferenceFolder(Generic[T]):
    """The result a.jpg takes a.png from it, or else a_0.png, a_1.png and so on, as in musubi-tuner."""

    def __init__(self, label: str) -> None:
        self.label = label
        self._by_result: dict[tuple[str, str], list[Candidate[T]]] = defaultdict(list)
        """A numbered file is here twice, by its folder and by each stem that its result may have, in lower case."""
        self._owners: dict[str, str | None] = {}

    def add(self, prefix: str, name: str, file: T) -> None:
        """`prefix` is the path of the file's folder within this one."""
        stem = split_suffix(name)[0].lower()
        self._owners[prefix + name] = None
        self._by_result[prefix, stem].append(Candidate(prefix + name, None, file))
        if numbered := _NUMBERED.fullmatch(stem):
            self._by_result[prefix, numbered[1]].append(Candidate(prefix + name, int(numbered[2]), file))

    def take(self, prefix: str, stem: str, other_stems: Collection[str]) -> list[T]:
        """Gives a result's references. `other_stems` are those of the results beside it, in lower case."""

        def own_stem(candidate: Candidate[T]) -> str:
            return split_suffix(candidate.name.rpartition("/")[2])[0]

        found = self._by_result.get((prefix, stem.lower())) or self._by_result.get(("", stem.lower()), [])
        found = [one for one in found if one.number is None or own_stem(one).lower() not in other_stems]
        found = [one for one in found if own_stem(one).startswith(stem)] or found
        rivals = {self._owners[candidate.name] for candidate in found} - {None, prefix + stem}
        self._owners.update({candidate.name: prefix + stem for candidate in found})
        if rivals:
            raise BadSample(
                f"its reference {self.label}{found[0].name} also goes with {rivals.pop()}; give {self.label} the "
                "subfolders that the results have"
            )
        return in_order([candidate._replace(name=self.label + candidate.name) for candidate in found])

    def unmatched(self) -> list[str]:
        return [self.label + name for name, owner in self._owners.items() if owner is None]


def take_from_each(folders: Sequence[ReferenceFolder[T]], prefix: str, stem: str, others: Collection[str]) -> list[T]:
    """A result may lack the last folders' references. With a gap, a later one would take an earlier one's place."""
    taken = []
    faults = []
    for folder in folders:
        try:
            taken.append(folder.take(prefix, stem, others))
        except BadSample as error:
            faults.append(error)
    if faults:
        raise faults[0]
    for folder, files, following in zip(folders, taken, taken[1:], strict=False):
        if following and not files:
            raise BadSample(f"it has no reference in {folder.label}, but one in the next folder; add the missing one")
    return [file for files in taken for file in files]
