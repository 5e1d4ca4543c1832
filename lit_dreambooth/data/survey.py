"""What the captions of a run are like: which are missing, lack their trigger, or are too long for the model."""

import heapq
import logging
import re
from collections import Counter
from collections.abc import Iterable

from lit_dreambooth.data.contract import Base
from lit_dreambooth.data.plan.samples import Samples, mentions
from lit_dreambooth.data.sources.captions import PLACEHOLDER, SUBJECT, is_json
from lit_dreambooth.data.sources.naming import is_side_file
from lit_dreambooth.data.sources.remarks import NAMES_IN_A_WARNING, PLACEHOLDER_KEPT, SIDE_IMAGES, Remark, Remarks
from lit_dreambooth.data.words import counted

log = logging.getLogger(__name__)

_LONGEST_KEPT = 2000
_PROMPTS_KEPT = 4
_TRIGGERS_KEPT = 32
_SPECIAL_TOKENS = 4
_LEAST_SHARE_WITH_SUBJECT = 0.25
_FILLER = frozenset(
    {"a", "an", "the", "of", "in", "on", "by", "with", "and", "photo", "photograph", "picture", "image", "portrait"}
    | {"painting", "drawing", "illustration", "style"}
)
_WILDCARD = re.compile(r"\{[^{}|\"]*\|[^{}]*\}|\|\|\||\[filewords\]")
_WILDCARDS = Remark(
    "Captions with {a|b}, ||| or [filewords] train as they are written",
    "For alternatives, write one on each line and set data.caption_lines to random. For |||, set data.keep_tags.",
)
_NO_TRIGGER = Remark(
    "With no trigger, [trigger] and [name] in captions become the image's prompt, or are left out if it has none",
    "Set data.trigger to the words that they stand for.",
)


def _likely_triggers(prompt: str, class_prompt: str | None) -> list[str]:
    """Guesses a prompt's trigger words, such as `sks` in `a photo of sks dog`."""
    words = [word for word in re.findall(r"[\w-]+", prompt.lower()) if word not in _FILLER]
    if class_prompt:
        return [word for word in words if not mentions(class_prompt, word)]
    return words[:-1] or words


class Survey:
    """A survey reads all captions once. Counts come with the key of a first example."""

    def __init__(self, samples: Samples, of_class: bool = False) -> None:
        self._samples = samples
        self._of_class = of_class
        self.remarks = Remarks()
        self._several_lines = Remark(
            f"Captions of several lines, or lists, are joined with a {samples.lines}",
            "Set data.caption_lines to say what they are: comma (tags), space (wrapped text), first (as in kohya) "
            "or random (one for each step, as in OneTrainer and SimpleTuner).",
        )
        self.uncaptioned = 0
        self.wordless: list[str] = []
        """These are the first images with neither a caption nor a prompt."""
        self.prompts: list[str] = []
        self.lacking: dict[tuple[str, bool], tuple[int, str]] = {}
        """This counts the captions that lack a trigger, by the trigger and whether it is put in front."""
        self.longest: list[tuple[int, str, str]] = []
        self.doubt_about_folders: str | None = None
        self.doubt_about_syntax: str | None = None
        self.doubt_about_trigger: str | None = None
        self._images: Counter[tuple[int, str]] = Counter()
        self._without_subject: Counter[tuple[int, str]] = Counter()
        """These two count images by their part and their folder's prompt."""
        prompts: dict[str, None] = {}
        firsts: dict[str, None] = {}
        triggers: dict[tuple[int, str], list[str]] = {}
        for part, (key, own, from_folder) in zip(samples.part_of.tolist(), samples.index.all_texts(), strict=True):
            caption = samples.compose(part, own, from_folder)
            text = str(caption)
            key = samples.parts[part].label + key
            if (part, from_folder) not in triggers:
                prompt = samples.prompt(part, from_folder)
                prompts[str(samples.compose(part, "", from_folder)) if prompt else ""] = None
                # What the user typed says more about the trigger than a folder's name does.
                typed = PLACEHOLDER.sub("", samples.parts[part].prompt or prompt).replace(SUBJECT, "")
                triggers[part, from_folder] = _likely_triggers(typed, samples.parts[part].class_prompt)
            self._look_at(part, key, own, from_folder)
            likely = triggers[part, from_folder]
            self._images[part, from_folder] += 1
            if not own:
                self.uncaptioned += 1
            if not text and len(self.wordless) < NAMES_IN_A_WARNING:
                self.wordless.append(key)
            if len(firsts) < _PROMPTS_KEPT:
                firsts[text] = None
            if caption.prefix:
                self._lacks(caption.prefix, added=True, key=key)
            elif own and likely and not samples.parts[part].trigger and not any(mentions(text, w) for w in likely):
                self._without_subject[part, from_folder] += 1
                if samples.parts[part].trigger is None:
                    self._lacks(" ".join(likely), added=False, key=key)
            if samples.lines == "random":
                text = max(map(str, samples.variants(part, own, from_folder)), key=len)
            push = heapq.heappush if len(self.longest) < _LONGEST_KEPT else heapq.heappushpop
            push(self.longest, (len(text.encode()), key, text))
        self.prompts = (list(filter(None, prompts)) or list(filter(None, firsts)))[:_PROMPTS_KEPT]
        self.triggers = self._triggers()
        """Each subject has its trigger, or else its prompt. No caption is among them, nor words that never train."""
        named = ((str(samples.compose(part, "", folder)), samples.parts[part].trigger) for part, folder in self._images)
        self.subjects = list(dict.fromkeys(pair for pair in named if pair[0]))[:_PROMPTS_KEPT]
        """These are the first subjects' prompts, each with its trigger."""
        self._look_for_subjects(triggers)

    def _triggers(self) -> list[str]:
        samples = self._samples
        named = (
            samples.parts[part].trigger or str(samples.compose(part, "", from_folder))
            for (part, from_folder), count in self._images.items()
            if self._without_subject[part, from_folder] < count
        )
        return list(dict.fromkeys(filter(None, named)))[:_TRIGGERS_KEPT]

    def _look_for_subjects(self, likely: dict[tuple[int, str], list[str]]) -> None:
        for (number, from_folder), count in self._without_subject.items():
            part = self._samples.parts[number]
            total = self._images[number, from_folder]
            if part.prompt and part.trigger is None and total - count < _LEAST_SHARE_WITH_SUBJECT * total:
                words = " ".join(likely[number, from_folder])
                self.doubt_about_trigger = (
                    f"The prompt is {part.prompt!r}, but {count:,} of its {counted(total, 'image')} have captions "
                    f"without {words!r}, and train on those alone. Set data.trigger to the subject's words, which "
                    'puts them in front. Or set it to "" to train the captions as they are.'
                )

    def _look_at_folder(self, part: int, key: str, from_folder: str) -> None:
        """kohya's reading is beyond doubt where the user's prompt holds the folder's words."""
        typed = self._samples.parts[part].prompt
        if typed and not all(mentions(typed, word) for word in from_folder.split()):
            self.doubt_about_folders = (
                f"{key} lies in a folder that is named as in kohya, but the prompt {typed!r} does not hold its words. "
                f"Set data.kohya_folders to false if that is just a name. Or set it to true, and the folder's number "
                f"repeats its images, and those with no caption train as {from_folder!r}."
            )

    def _look_at(self, part: int, key: str, own: str, from_folder: str) -> None:
        """Notes where an image trains on other words than the user may expect."""
        samples = self._samples
        typed = samples.parts[part].prompt
        prompt = samples.prompt(part, from_folder)
        written = own or prompt
        if from_folder and not self.doubt_about_folders:
            self._look_at_folder(part, key, from_folder)
        if typed and prompt != typed and not own:
            name = "class_prompt" if self._of_class else "instance_prompt"
            what = f"Folder names like 10_words give images their repeats, and their prompt in place of data.{name}"
            advice = "If they are not meant as in kohya, set data.kohya_folders to false."
            self.remarks.add(f"{key} gets {prompt!r}", Remark(what, advice))
        if "\n" in own and samples.caption_lines is None and not (samples.rules.keeps_json_captions and is_json(own)):
            self.remarks.add(key, self._several_lines)
        if "[" in written or "|" in written or SUBJECT in written:  # Few captions do, and there may be millions.
            self._look_at_syntax(part, key, written, has_prompt=bool(own and prompt))
        if is_side_file(key.removeprefix(samples.parts[part].label)):
            self.remarks.add(key, SIDE_IMAGES)

    def _look_at_syntax(self, part: int, key: str, written: str, has_prompt: bool) -> None:
        samples = self._samples
        if PLACEHOLDER.search(written) or (samples.rules.fills_subject and SUBJECT in written):
            if not samples.rules.fills_placeholders:
                self.remarks.add(key, PLACEHOLDER_KEPT)
            elif samples.parts[part].trigger is None and not self._of_class:
                self.remarks.add(key, _NO_TRIGGER)
                if not has_prompt:
                    self.doubt_about_trigger = (
                        f"The caption of {key} has a placeholder for the subject, and nothing to put there. Set "
                        'data.trigger to the subject\'s words, or to "" to leave the placeholder out.'
                    )
        if found := _WILDCARD.search(written):
            self.remarks.add(key, _WILDCARDS)
            self.doubt_about_syntax = (
                f"The caption of {key} holds {found[0][:60]}, which has a meaning only in other trainers. "
                f"{_WILDCARDS.advice} To train on it as it is written, set data.literal_captions to true."
            )

    def _lacks(self, trigger: str, added: bool, key: str) -> None:
        count, first = self.lacking.get((trigger, added), (0, key))
        self.lacking[trigger, added] = count + 1, first

    def warnings(self, most_names: int = NAMES_IN_A_WARNING) -> list[str]:
        found = self.remarks.warnings(most_names)
        if self._of_class:
            return found
        return found + [
            f"The trigger {trigger!r} is missing from {counted(count, 'caption')} (first {first}). "
            + ("It is put in front." if added else "Set data.trigger to put it in front.")
            for (trigger, added), (count, first) in list(self.lacking.items())[:NAMES_IN_A_WARNING]
        ]


class Truncation:
    """Says once that captions are cut: before training for the longest, or else when a step first meets one."""

    def __init__(self, base: Base) -> None:
        self._base = base
        self._lengths: dict[str, int] = {}
        self.count = 0

    def _tokens(self, caption: str) -> int:
        # A token is at least one byte, and tokenizers add a few of their own.
        if len(caption.encode()) + _SPECIAL_TOKENS <= self._base.token_limit:
            return 0
        if caption not in self._lengths:
            if len(self._lengths) > 4 * _LONGEST_KEPT:
                self._lengths.clear()
            self._lengths[caption] = self._base.count_tokens(caption)
        return self._lengths[caption]

    def check(self, keyed_captions: Iterable[tuple[str, str]], complete: bool = False) -> None:
        if self.count:
            return
        limit = self._base.token_limit
        lengths = ((self._tokens(caption), key) for key, caption in keyed_captions)
        cut = [(tokens, key) for tokens, key in lengths if tokens > limit]
        if cut:
            self.count = len(cut)
            tokens, key = max(cut)
            log.warning(
                f"{'' if complete else 'At least '}{counted(len(cut), 'caption')} will be truncated to {limit} "
                f"tokens ({key} has {tokens}). "
                "Raise model.max_caption_tokens (75, 150, 225, ...) to train on all of their text."
            )
