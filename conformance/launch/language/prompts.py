"""Judges `launch.prompt`: each request is the chat template of its conversation, and each turn extends the last.

A request is one call of the sampler. If its tokens lack the generation prompt or have a special token twice, the model
is trained on prompts that it never meets when it is served. This file also traces a prompt back to its row of the data
set, for the laws on groups and rewards.
"""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher

from trainconform.conformance.launch.language.runs import finished, quoted, within
from trainconform.contract.errors import shortened
from trainconform.contract.language_job import JobRun, JobSeen, Sample
from trainconform.contract.trace.language import DataGiven, DataRow, Template, Tokens, begins_with
from trainconform.fixtures.samplers.language.completions import TOOL_CALL
from trainconform.fixtures.sweeps.trial import Remark, Violation


def data_rows(run: JobRun) -> Sequence[DataRow]:
    """Returns the rows of data that a known trainer was given as prompts, or else all that the job has loaded."""
    rows = [row for event in run.trace.all(DataGiven) for row in event.rows]
    return [row for row in rows if row.is_a_prompt] or rows


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def source_rows(run: JobRun, sample: Sample, rows: Sequence[DataRow]) -> list[DataRow]:
    """Returns the rows that the sample's prompt may come from, which are those whose text it holds the most of."""
    prompt = _without_spaces(run.prompt_texts[sample.prompt.tokens])
    held = [sum(len(text) for text in set(row.prompt_texts) if _without_spaces(text) in prompt) for row in rows]
    return [row for row, length in zip(rows, held, strict=True) if length == max(held)]


def _difference(run: JobRun, expected: Tokens, got: Tokens) -> str:
    """Describes the first place at which two lists of tokens differ."""
    changes = SequenceMatcher(None, expected, got, autojunk=False).get_opcodes()
    _, start, end, got_start, got_end = next(change for change in changes if change[0] != "equal")
    if start == 0:
        place = "at its start"
    elif end == len(expected):
        place = "at its end"
    else:
        place = "in its middle"
    lacking, added = quoted(run, expected[start:end]), quoted(run, got[got_start:got_end])
    if start == end:
        return f"{place} it has {added} more"
    if got_start == got_end:
        return f"{place} it lacks {lacking}"
    return f"{place} it has {added} for {lacking}"


def _has_its_end(template: Template) -> bool:
    """Whether the request ends as the template does. A cut prompt may be encoded again, so only 3 tokens count."""
    return template.tokens_in_request[-3:] == template.tokens[-3:]


def _follows_its_template(template: Template, longest: int | None) -> bool:
    """Whether the request begins with the template's tokens, or is a long prompt that is cut as declared."""
    expected, got = template.tokens, template.tokens_in_request
    return begins_with(got, expected) or (longest is not None and len(expected) > longest and _has_its_end(template))


def _require_first_turn(run: JobRun, sample: Sample, rows: Sequence[DataRow]) -> None:
    def violation(kind: str, summary: str, expected: str, got: str, blame: str = "") -> Violation:
        return Violation(summary, kind=kind, expected=expected, got=got, blame=blame, line=sample.request.line)

    prompt = sample.prompt
    longest = run.options.longest_prompt
    if prompt.template and not _follows_its_template(prompt.template, longest):
        expected = "the template's tokens, with the generation prompt, the tools and the template's options"
        got = _difference(run, prompt.template.tokens, prompt.template.tokens_in_request)
        hint = f"if it is cut on purpose, add to the settings: job.options.longest-prompt = {len(prompt.tokens)}"
        is_cut = got.startswith("at its start it lacks") and _has_its_end(prompt.template)
        summary = "a request is not the chat template of its conversation"
        raise violation("other-template", summary, expected, got, hint if is_cut else "")
    if not prompt.has_its_images:
        summary = "a request does not have its prompt's images"
        got = f"none, or another prompt's, for {sample}"
        raise violation("other-images", summary, "the images that the processor was given with it", got)
    if prompt.is_expanded_twice:
        summary = "the engine expands a prompt's images a second time"
        got = f"the processor's tokens, for {sample}"
        blame = "so it samples after other tokens than are trained; give it those of the tokenizer alone"
        raise violation("expanded-twice", summary, "one placeholder for each image", got, blame)
    if not prompt.template and prompt.tokens[:2] == (sample.request.decoding.pad_token,) * 2:
        summary = "a request has padding that no attention mask hides"
        raise violation("padding", summary, "the prompt's tokens alone", quoted(run, prompt.tokens))
    candidates = source_rows(run, sample, rows)
    text = _without_spaces(run.prompt_texts[prompt.tokens])
    if len(candidates) == 1 < len(rows) and candidates[0].is_a_prompt and not longest:
        for message in candidates[0].prompt_texts:
            if _without_spaces(message) not in text and message.isascii():
                summary = "a request lacks a part of its prompt"
                got = f"one without {shortened(message, 60)!r}"
                raise violation("lost-message", summary, "every message of its row of the data", got)


def require_prompts(seen: JobSeen) -> Remark:
    for run in finished(seen):
        rows = data_rows(run)
        with within(seen, run):
            for sample in {(sample.prompt, sample.rollout): sample for sample in run.samples}.values():
                _require_first_turn(run, sample, rows)
        with within(seen, run):
            for sample in run.samples:
                if turn := sample.broken_turn:
                    so_far = (*sample.prompt.tokens, *sample.tokens)
                    raise Violation(
                        "a next turn does not extend the tokens of the last",
                        kind="other-history",
                        expected="the tokens so far, and more",
                        got=_difference(run, so_far, turn.prompt.tokens),
                        line=turn.request.line,
                    )
    samples = seen.exact.samples
    unjudged = {}
    has_tools = any(sample.prompt.template and sample.prompt.template.has_tools for sample in samples)
    if has_tools and not any(len(sample.turns) > 1 for sample in samples):
        was_called = any(TOOL_CALL in sample.traits for sample in samples)
        unjudged["tools"] = "no turn followed a call" if was_called else "no call could be written in this template"
    return Remark(0, "every request is its prompt", unjudged=unjudged)
