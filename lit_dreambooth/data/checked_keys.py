"""What can be checked of the `data` keys before any image is read."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from PIL import ImageColor

from lit_dreambooth.data.cache.folder import Cache
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.plan.classes import ClassSet
from lit_dreambooth.data.sources import captions, files, kohya_folders, opening, text
from lit_dreambooth.data.sources.attachments import KINDS, MASK
from lit_dreambooth.data.sources.folders import ImageFolder
from lit_dreambooth.data.sources.naming import kohya_name
from lit_dreambooth.data.sources.reading import Reading
from lit_dreambooth.errors import UserError
from lit_dreambooth.run.migrations import CURRENT_RULES
from lit_dreambooth.settings import data as declared
from lit_dreambooth.settings import ranges
from lit_dreambooth.settings.data import Subject, as_list
from lit_dreambooth.storage import cache_root, redact


def _text(key: str, value: str | None) -> str | None:
    try:
        return captions.clean(value) or None
    except BadSample as error:
        raise UserError(f"{key}: {error}. Shorten it.") from None


def attachment_folders(subject: Subject) -> dict[str, str]:
    named = {kind: getattr(subject, f"{kind}_data", None) for kind in KINDS}
    return {kind: folder for kind, folder in named.items() if folder}


class CheckedKeys(declared.DataKeys):
    """The keys, with all that follows from them alone."""

    rules = CURRENT_RULES
    """The rules by which files become images and captions."""
    prior = "images"
    """This is the `model.prior` of the module that the data is for."""

    @property
    def reads_folder_names(self) -> bool:
        return self.kohya_folders is not False

    @property
    def unused_attachments(self) -> frozenset[str]:
        return frozenset() if self.masks == "files" else frozenset({MASK})

    @cached_property
    def _kohya_layout(self) -> kohya_folders.KohyaLayout | None:
        is_strict = self.kohya_folders == "strict"
        return (
            kohya_folders.read(self.instance_data, "data.instance_data") if is_strict and self.instance_data else None
        )

    @cached_property
    def _passed_over_by_kohya(self) -> list[str]:
        """kohya reads a folder of class images by the same rules, where it has such folders."""
        folders = list(self._kohya_layout.passed_over) if self._kohya_layout else []
        if self.kohya_folders == "strict" and self.class_data and self.rules.checks_class_images:
            with suppress(UserError):  # It may be yet to be made.
                classes = kohya_folders.read(self.class_data, "data.class_data")
                folders += classes.passed_over if classes.used else []
        return folders

    def _kohya_subjects(self, whole: Subject) -> dict[str, Subject]:
        if not (self._kohya_layout and self._kohya_layout.used):
            raise UserError(
                f"data.instance_data: {redact(whole.instance_data)} has no folder of images with a name like "
                '"10_sks dog". Make one, or set data.kohya_folders to true to read all of its images.'
            )
        return {
            f"data.[{files.split(location)[1]}].": replace(
                whole, instance_data=location, instance_prompt=prompt, repeats=whole.repeats or repeats
            )
            for location, repeats, prompt in self._kohya_layout.used
        }

    def _kohya_warnings(self) -> list[str]:
        layout = self._kohya_layout
        names = [files.split(folder)[1] for folder in self._passed_over_by_kohya]
        names += ["the images that lie in no folder"] if layout and layout.has_loose_images else []
        return [f"As in kohya, these are not used (data.kohya_folders is strict): {', '.join(names)}."] if names else []

    def _trigger_of(self, key: str, subject: Subject) -> str | None:
        """An empty one says that none is wanted."""
        is_own = subject.trigger or (subject.trigger == "" and self.rules.refuses_doubts)
        trigger = subject.trigger if is_own else self.trigger
        return None if trigger is None else _text(f"{key}trigger", trigger) or ""

    def _reads_subfolders(self, subject: Subject) -> bool:
        return self.subfolders if subject.subfolders is None else subject.subfolders

    def _subjects(self) -> dict[str, Subject]:
        """By the start of their config keys."""
        found = {f"data.subjects[{number}].": one for number, one in enumerate(self.subjects or [])}
        if self.instance_data is not None:
            first = Subject(
                self.instance_data, repeats=self.repeats, mask_data=self.mask_data, reference_data=self.reference_data
            )
            found = (self._kohya_subjects(first) if self.kohya_folders == "strict" else {"data.": first}) | found
        return {
            key: replace(
                one,
                instance_prompt=_text(f"{key}instance_prompt", one.instance_prompt or self.instance_prompt),
                trigger=self._trigger_of(key, one),
            )
            for key, one in found.items()
        }

    def _class_owners(self) -> list[Subject]:
        return [Subject("", class_prompt=self.class_prompt, class_data=self.class_data), *(self.subjects or [])]

    def _class_sets(self) -> list[ClassSet]:
        return self._classes_named() if self.prior == "images" else []

    def _classes_named(self) -> list[ClassSet]:
        """Subjects of one class share its images."""
        found: dict[tuple[str | None, str], ClassSet] = {}
        for owner in self._class_owners():
            if prompt := _text("data.class_prompt", owner.class_prompt):
                place = None if owner.class_data is None else files.normalize(owner.class_data)
                wanted = self.num_class_images if owner.num_class_images is None else owner.num_class_images
                new = ClassSet(place, prompt, 0, self._reads_subfolders(owner), self.rules)
                one = found.setdefault((place, prompt), new)
                one.wanted = max(one.wanted, wanted)
        return list(found.values())

    def _reading(self, subject: Subject | None = None) -> Reading:
        subject = subject or Subject("")
        others = [one.class_data for one in self._class_owners()]
        for one in self._subjects().values():
            others += [one.instance_data, *attachment_folders(one).values(), *as_list(one.reference_data)]
        others += self._passed_over_by_kohya
        cache = Cache(cache_root(self.cache_dir), 0)
        others += map(str, (cache.root, cache.packs, cache.scans, cache.downloads, cache.encodings, cache.class_images))
        leave_out = frozenset(files.normalize(place) for place in others if place)
        folders = {kind: files.normalize(folder) for kind, folder in attachment_folders(subject).items()}
        encoding = text.codec_name(self.caption_encoding, "data.caption_encoding")
        return Reading(
            self.caption_field,
            folders,
            leave_out,
            encoding,
            self.rules,
            subfolders=self._reads_subfolders(subject),
            unused_attachments=self.unused_attachments,
            reference_folders=tuple(map(files.normalize, as_list(subject.reference_data))),
        )

    @property
    def class_prompts(self) -> list[str]:
        return list(dict.fromkeys(one.prompt for one in self._classes_named()))

    @property
    def has_prior(self) -> bool:
        return bool(self._classes_named())

    @property
    def reference_folder_count(self) -> int:
        """A subject names at most so many. Until the images are indexed, this is all that is known of references."""
        return max(len(as_list(owner.reference_data)) for owner in (self, *(self.subjects or ())))

    @property
    def largest_resolution(self) -> int | None:
        return max(self.resolutions) if self.resolutions else self.resolution

    @property
    def images_per_step(self) -> int:
        return self.global_batch_size * (2 if self.has_prior else 1)

    def _check_values(self) -> None:
        self.check_ranges()
        for number, subject in enumerate(self.subjects or []):
            for name, allowed in ranges.stated_by(Subject).items():
                ranges.check(f"data.subjects[{number}].{name}", getattr(subject, name), allowed)
        for resolution in self.resolutions or []:
            ranges.check("data.resolutions", resolution, ranges.PIXELS)
        try:
            ImageColor.getcolor(self.background, "RGB")
        except ValueError:
            raise UserError(f"data.background: {self.background!r} is no colour. Write white or '#808080'.") from None
        if self.instance_data is None and not self.subjects:
            raise UserError("No images are named. Set data.instance_data to a folder of photos, shards or a URL.")
        if self.instance_data is None and (self.repeats or self.mask_data or self.reference_data):
            raise UserError(
                "data.repeats, data.mask_data and data.reference_data go with data.instance_data. Set them for each "
                "subject."
            )

    def check(self, need_captions: bool = True) -> None:
        """Refuse what is wrong at a glance. It reads names, and no images."""
        self._check_values()
        for key, subject in self._subjects().items():
            reading = self._reading(subject)
            found = opening.find(subject.instance_data, f"{key}instance_data", reading.leave_out, reading.subfolders)
            for kind, folder in attachment_folders(subject).items():
                opening.find(folder, f"{key}{kind}_data")
            for folder in as_list(subject.reference_data):
                opening.find_references(folder, f"{key}reference_data", found.root)
            if subject.mask_data and self.masks != "files":
                raise UserError(f"{key}mask_data is set, but data.masks is {self.masks}. Set it to files.")
            is_kohya = self.reads_folder_names and kohya_name(files.split(found.root)[1])
            named = subject.instance_prompt or subject.trigger or is_kohya
            if need_captions and found.is_folder and not named:
                entries = ImageFolder(found.root, reading)
                if not any(one.sidecars or one.listed or (self.reads_folder_names and one.prompt) for one in entries):
                    problem = (
                        f"The images in {redact(found.root)} have no captions, and there is no prompt. "
                        f'Set {key}instance_prompt, as in "a photo of sks dog", or put NAME.txt beside each image.'
                    )
                    raise UserError("\n".join([problem, *entries.remarks.warnings()]))
        for owner in self._class_owners():
            if owner.class_data is not None and not (owner.class_prompt or "").strip():
                raise UserError('class_data is set, but its class_prompt is not. Set it, as in "a photo of a dog".')
        classes = self._class_sets()
        places = [one.location for one in classes if one.location]
        instances = {files.normalize(subject.instance_data) for subject in self._subjects().values()}
        for one in classes:
            if one.location in instances or places.count(one.location or "") > 1:
                raise UserError(
                    f"class_data {redact(str(one.location))} is also used for other images. Give each its own."
                )
            if one.find(self._reading()) is None and one.wanted == 0:
                raise UserError(
                    "data.class_prompt is set, but data.num_class_images is 0. Raise it, or unset the prompt."
                )
