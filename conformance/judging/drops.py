"""Parses a trainer's warnings, to tell whether they announce that samples are dropped, and how many.

A trainer may drop samples that do not divide among its ranks or steps, but laws such as `split.announces-drop` require
that it says so. Trainers word that freely, so the patterns here accept many phrasings. They must also reject warnings
about other things, such as a skipped checkpoint, which would otherwise excuse a silent drop.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

_SINGLE = r"pairs?|samples?|rollouts?|sequences?|trajector(?:y|ies)|episodes?|transitions?|rows?|examples?|items?"
_DATA = rf"(?:{_SINGLE}|(?:micro|mini)?batch(?:es)?|groups?|shards?|data|timesteps|remainder|leftovers?|tail|rest)"
_REMOVES = (
    r"(?:drop(?:s|ped|ping)?|(?:discard|trim|skip|ignor|omit|remov|exclud|truncat|filter)\w*|cut(?:s|ting)?"
    r"|los(?:t|es?|ing)|(?:left|leav\w+) out|thr[oe]w\w* away|unused|untrained|(?:not|never) (?:be )?(?:train|us)\w+)"
)
_KEEPS = r"(?:keep\w*|kept|only (?:train|us)\w+|(?:train|us)\w+(?: on)? only)"
_RAGGED = r"(?:divi(?:de[sd]?|sible)|uneven\w*|remainder|left ?over|multiple of|fills? no|not fi(?:ll|t))"
# What else trainers skip, cut or ignore. Near such a word, "skipping" is not about the samples.
_OTHER_SUBJECT = (
    r"(?:wandb|tensorboard|log(?:s|ged|ging)?|metrics?|eval\w*|valid\w*|checkpoints?|sav(?:e|ed|ing)|upload\w*|dump\w*"
    r"|cache\w*|prompts?|texts?|tokens?|captions?|responses?|lengths?|images?|frames?|keys?|columns?|fields?|options?"
    r"|arg\w*|flags?|checks?|checksum|weights?|size|shuffl\w+|pad\w*)"
)
_PREPOSITION = r"(?:for|in|on|at|from|with|because|since|as)"
_FEW_WORDS = rf"(?: (?!(?:{_OTHER_SUBJECT}|{_PREPOSITION}) )\w+){{0,5}}?"
_FILLER = r"(?: (?:the|last|first|final|trailing|extra|remaining|some|them|of|\d+))*"
_ANNOUNCES = re.compile(
    "|".join(
        [
            # "Dropping the last 3 train pairs", "step 0 keeps 3 of 5 rollouts"
            rf" (?:{_REMOVES}|{_KEEPS}){_FEW_WORDS} {_DATA} (?!{_OTHER_SUBJECT} )",
            # "3 samples will be discarded"
            rf" {_DATA}{_FEW_WORDS} {_REMOVES} (?!(?:the )?{_OTHER_SUBJECT} )",
            # "10 pairs do not divide among 4 ranks", "batch size 10 is not divisible by 4"
            rf" {_DATA}(?: size)?{_FEW_WORDS} {_RAGGED} | {_RAGGED}{_FEW_WORDS} (?:{_DATA}|split|ranks) ",
            # "Dropping the last 3", with nothing else that could be dropped
            rf"(?:^|\|){_FILLER} {_REMOVES}{_FILLER} (?:$|\||to )",
        ]
    )
)
# Clauses that use the same words, and say that all is kept or that something is only shortened.
_DROPS_NOTHING = re.compile(
    rf" (?:(?:no|none of the) (?:\w+ )?{_DATA}|(?:not|never) (?:be )?(?:drop|discard|skip|trim)\w*|{_KEEPS} all"
    r"|(?:sequences?|sample) (?:\w+ )?truncated|truncating [^|]* tokens?|data ?loader workers?) [^|]*"
)
_COUNT = re.compile(
    rf" {_REMOVES}(?: [a-z]+){{0,2}} (?P<after>\d{{1,9}})(?: of \d+)?(?: [a-z]+){{0,2}}? (?P<unit>{_SINGLE}) "
    r"(?!per |(?:\w+ )?(?:each|every) )"
    rf"|(?<! of) (?P<before>\d{{1,9}})(?: [a-z]+)? (?P<noun>{_SINGLE})(?: (?:are|were|is|was|will|be))* {_REMOVES} "
    r"(?:$|\||to )"
)
_LONGEST_READ = 2000


class Announcement(NamedTuple):
    """A warning that says that samples are dropped."""

    text: str
    stated: int | None
    """How many pairs or samples it says are dropped, if it does."""
    in_pairs: bool
    """Whether that count is one of pairs."""


def _normalized(warning: str) -> str:
    """Returns the warning in lower case, with spaces around each word, and a bar wherever a clause ends."""
    text = warning[:_LONGEST_READ].lower().replace("(s)", "s").replace("n't", " not")
    return f" {' '.join(re.findall(r'[a-z]+|[0-9]+|[|]', re.sub(r'[.,;:]( |$)', ' | ', text)))} "


def _without_numbers(warning: str) -> str:
    return re.sub(r"\d+", "", warning)


def announcements(warnings: Iterable[str], *, usual: Iterable[str] = ()) -> list[Announcement]:
    """Returns the warnings that announce a drop. A `usual` warning, which also comes without a drop, announces none."""
    parsed = []
    usual_templates = set(map(_without_numbers, usual))
    for warning in warnings:
        words = _DROPS_NOTHING.sub(" | ", _normalized(warning))
        if _without_numbers(warning) not in usual_templates and _ANNOUNCES.search(words):
            count = _COUNT.search(words)
            stated = int(count["after"] or count["before"]) if count else None
            in_pairs = bool(count and (count["unit"] or count["noun"]).startswith("pair"))
            parsed.append(Announcement(warning, stated, in_pairs))
    return parsed


def is_announced(
    lost: int, announced: Iterable[Announcement], *, remainder: int, pairs_per_sample: int = 1, ranks: int = 1
) -> bool:
    """Whether the warnings account for `lost` pairs, where dividing the batch leaves `remainder` over.

    A warning without a count announces the remainder and no more. Counts must cover what was lost, and beyond the
    remainder they must be exact. Within it, one rank may warn for all `ranks`.
    """
    announced = list(announced)
    if lost <= remainder and any(announcement.stated is None for announcement in announced):
        return True
    # Some trainers call a pair a sample.
    for size in {1, pairs_per_sample}:
        counts = [(stated or 0) * (1 if in_pairs else size) for _, stated, in_pairs in announced]
        if lost in (sum(counts), *counts) or lost <= min(remainder, ranks * sum(counts)):
            return True
    return False


def describe_warnings(warnings: Iterable[str]) -> str:
    """Quotes the first warning for a violation, so that a user whose warning was not understood can see why."""
    first = next(iter(warnings), None)
    return "no warning" if first is None else f"no warning that announces as much, but only such as {first!r}"
