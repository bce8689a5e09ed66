"""The laws of the `conditioning` contract, in which a trainer batches text embeddings for a diffusion model.

A sample's prediction must not depend on which samples share its micro-batch, or training scores another velocity than
sampling used. The laws check the tensors that the trainer builds, and compare each row's output with that of the sample
run alone. A trainer may have two paths: collating pads the texts of several samples to one length, and expanding is a
cheaper path that repeats one sample's text.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trainconform.conformance.judging.expected import closest
from trainconform.conformance.judging.rows import check_rows, compare_alone, masks, samples_in
from trainconform.conformance.judging.tolerance import Comparison, identical, worst
from trainconform.contract.cases.diffusion import ConditioningCase
from trainconform.contract.cases.loops import TrainCase
from trainconform.contract.data import Rollout
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Forward, Observation
from trainconform.contract.policies import Conditioning, Declared
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.observe.conditioning import LAST_ROW_ALONE, Built
from trainconform.fixtures.probes.conditioning import FORWARDS, IN_THE_LOOP, INPUTS, mixes_shapes
from trainconform.fixtures.sweeps.checks import law
from trainconform.fixtures.sweeps.trial import Remark, Trial, Violation, flag, part, relevant

Seen = Observation[Rollout]
Forwarding = Trial[ConditioningCase, Seen]


def _no_expand(declared: Declared) -> str | None:
    return None if declared.has("expand") else "the trainer has no expand path"


def _shapes_cannot_mix(declared: Declared) -> str | None:
    name = declared.policy(Conditioning).family
    return None if diffusion(name).flat_latents else f"in {name}, latents of different shapes do not stack"


def _flag_wrong_rows(seen: Seen, forward: Forward, comparisons: list[Comparison], summary: str) -> Remark:
    """Flags each row of a forward whose comparison does not hold, starting with the worst."""
    relevant(comparisons)
    wrong = [(row, comparison) for row, comparison in enumerate(comparisons) if not comparison.holds]
    for row, comparison in sorted(wrong, key=lambda judged: -judged[1].share):
        family = diffusion(seen.recipe.family)
        picture = masks(family.texts_in(forward.inputs), [sample.positive for sample in samples_in(seen, forward)])
        right_mask_matters = picture.got == picture.expected and not all(map(all, picture.got))
        violation = comparison.violation(summary, family.library_fault() if right_mask_matters else "", [picture])
        violation.about = forward.path
        forward_number = next(number for number, candidate in enumerate(seen.forwards) if candidate is forward)
        violation.place = forward_number, row
        flag(violation)
    return worst(comparisons).remark()


def _each_row_equals_itself_alone(seen: Seen, summary: str) -> Remark:
    relevant(seen.forwards)
    return closest(
        _flag_wrong_rows(
            seen,
            forward,
            [compare_alone(seen, forward, row) for row in range(len(forward.rows))],
            f"{summary} ({forward.path})",
        )
        for forward in seen.forwards
    )


@law("conditioning.collate", INPUTS)
def test_collated_rows_keep_their_values_and_masks(trial: Trial[ConditioningCase, Built]) -> None:
    """Rows keep their order and values, padded to the longest, with a mask true on exactly their tokens.

    The image attends to padding or loses words, differently in each micro-batch.

    Usually the mask is built from the tensor's width and not from the text's length, or is off by one.
    """
    family, texts, by_path = trial.answer
    collated = diffusion(family).texts_in(by_path["collate"])
    check_rows(collated, texts)
    longest = max(text.length for text in texts)
    width = collated.embeds.shape[1]
    if width not in (longest, max(len(text.embeds) for text in texts)):
        raise Violation("the batch is not padded to its longest text", kind="width", expected=longest, got=width)


@law("conditioning.expand", INPUTS, unless=_no_expand)
def test_expanding_builds_what_collating_copies_builds(trial: Trial[ConditioningCase, Built]) -> None:
    """The cheaper path for a same-sample micro-batch builds the embeddings that collating copies builds.

    Otherwise a sample's conditioning depends on who shares its micro-batch.

    Usually the cheap path skips the trimming and the mask of an embedding that came padded.
    """
    relevant(len(trial.case.texts) == 1)
    family, texts, by_path = trial.answer
    expanded, collated = (diffusion(family).texts_in(by_path[path]) for path in ("expand", "collate"))
    width, collated_width = expanded.embeds.shape[1], collated.embeds.shape[1]
    with part(amend=lambda violation: setattr(violation, "about", "expand")):
        check_rows(expanded, texts)
        # A path that trims the padding and one that masks it build the same tokens.
        if width not in (texts[0].length, collated_width):
            summary = "expanding pads to another width than collating"
            raise Violation(summary, kind="width", expected=collated_width, got=width)


def _same_inputs(inputs: Mapping[str, Any], other_inputs: Mapping[str, Any]) -> bool:
    def same(name: str) -> bool:
        is_tensor = isinstance(inputs[name], torch.Tensor)
        return identical(other_inputs[name], inputs[name]) if is_tensor else bool(inputs[name] == other_inputs[name])

    return inputs.keys() == other_inputs.keys() and all(map(same, inputs))


@law("conditioning.same-forward", FORWARDS, unless=_no_expand, presupposes=["conditioning.expand"])
def test_both_paths_give_the_same_forward(trial: Forwarding) -> Remark:
    """The forward is the same by the expand path and the collate path.

    Otherwise the gradient depends on how micro-batches happen to line up with samples.

    Usually only one of the paths passes the mask.
    """
    relevant(len(trial.case.texts) == 1)
    seen = trial.answer
    collated, expanded = seen.forwards[:2]
    comparisons = [compare_alone(seen, expanded, row, against=output) for row, output in enumerate(collated.output)]
    if _same_inputs(collated.inputs, expanded.inputs) and worst(comparisons).error > 0:
        summary = "identical inputs gave different forwards"
        flag(Violation(summary, kind="not-repeatable", expected=0, got=f"{worst(comparisons).error:.2g}"))
    return _flag_wrong_rows(seen, expanded, comparisons, "the forward differs between the two paths")


@law("conditioning.padding", FORWARDS, IN_THE_LOOP, presupposes=["conditioning.collate", "conditioning.expand"])
def test_padding_does_not_reach_the_forward(trial: Trial[ConditioningCase | TrainCase, Seen]) -> Remark:
    """A sample's forward in a mixed-length batch equals its forward alone, also if it came padded, by any path.

    Training scores another velocity than sampling used, so the ratio is off before any update.

    Usually a mask is missing on one path, or the model ignores it.
    """
    relevant(isinstance(trial.case, TrainCase) or not mixes_shapes(trial.case))
    return _each_row_equals_itself_alone(trial.answer, "a sample's forward differs from its forward alone")


@law("conditioning.batch-size", FORWARDS, presupposes=["conditioning.padding"])
def test_a_forward_does_not_depend_on_the_batch_size(trial: Forwarding) -> Remark:
    """A pair's forward does not depend on the micro-batch size.

    Otherwise tuning the micro-batch size for memory changes what is learned.

    Usually something is computed over the batch, or taken from its first row.
    """
    relevant(not mixes_shapes(trial.case))
    seen = trial.answer
    together, alone = seen.forwards[0], seen.forwards[-1]
    relevant(alone.path == LAST_ROW_ALONE)
    comparison = compare_alone(seen, together, -1, against=alone.output[0])
    return _flag_wrong_rows(seen, together, [comparison], "the last pair's forward changes when it is batched")


@law("conditioning.mixed-shapes", FORWARDS, should=True, unless=_shapes_cannot_mix)
def test_mixed_image_shapes_are_right_or_refused(trial: Forwarding) -> Remark | None:
    """Different image shapes with equal token counts in one micro-batch are right or refused.

    The model takes the first row's positions for all, so portrait and landscape samples bend each other.

    Usually nothing compares the shapes, because the tensors stack without complaint.
    """
    relevant(mixes_shapes(trial.case))
    if trial.declined():
        return None
    return _each_row_equals_itself_alone(trial.answer, "a sample's forward uses another's image shape")
