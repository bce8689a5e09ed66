"""Text embeddings to a micro-batch."""

from __future__ import annotations

from typing import Any

from trainconform.contract.cases.diffusion import ConditioningCase, TrainCase
from trainconform.contract.lazy import torch
from trainconform.fixtures.engine.checks import law
from trainconform.fixtures.engine.probe import Setup
from trainconform.fixtures.engine.trial import Remark, Trial, Violation, relevant
from trainconform.fixtures.models import qwen
from trainconform.fixtures.models.rows import check_rows, compare_alone, masks
from trainconform.fixtures.models.tolerance import Comparison, identical, worst
from trainconform.fixtures.probes.conditioning import (
    FORWARDS,
    IN_THE_LOOP,
    INPUTS,
    LAST_ROW_ALONE,
    Batch,
    Built,
    mixes_shapes,
    texts,
)

Forwarding = Trial[ConditioningCase, list[Batch]]


def _no_expand(setup: Setup) -> str | None:
    return None if setup.has("expand") else "the trainer has no expand path"


def _judge(batch: Batch, comparisons: list[Comparison], summary: str) -> Remark:
    relevant(comparisons)
    comparison = worst(comparisons)
    if not comparison.holds:
        picture = masks(batch.inputs, [row.text for row in batch.rows])
        right_mask_matters = picture.got == picture.expected and not all(map(all, picture.got))
        violation = comparison.violation(summary, qwen.library_fault() if right_mask_matters else "", [picture])
        violation.about = batch.path
        raise violation
    return comparison.remark()


def _equals_alone(trial: Trial[Any, list[Batch]], summary: str) -> Remark:
    relevant(trial.answer)
    remarks = [
        _judge(
            batch, [compare_alone(trial.setup, trial.case.seed, row) for row in batch.rows], f"{summary} ({batch.path})"
        )
        for batch in trial.answer
    ]
    return max(remarks, key=lambda remark: remark.weight)


@law("conditioning.collate", INPUTS)
def test_collated_rows_keep_their_values_and_masks(trial: Trial[ConditioningCase, Built]) -> None:
    """Rows keep their order and values, padded to the longest, with a mask true on exactly their tokens.

    The image attends to padding or loses words, differently in each micro-batch.

    Usually the mask is built from the tensor's width and not from the text's length, or is off by one.
    """
    own, built = texts(trial.case), trial.answer["collate"]
    check_rows(built, own)
    longest, width = max(text.length for text in own), built["encoder_hidden_states"].shape[1]
    if width not in (longest, max(len(text.embeds) for text in own)):
        raise Violation("the batch is not padded to its longest text", expected=longest, got=width)


@law("conditioning.expand", INPUTS, unless=_no_expand)
def test_expanding_builds_what_collating_copies_builds(trial: Trial[ConditioningCase, Built]) -> None:
    """The cheaper path for a same-sample micro-batch builds the embeddings that collating copies builds.

    Otherwise a sample's conditioning depends on who shares its micro-batch.

    Usually the cheap path skips the trimming and the mask of an embedding that came padded.
    """
    relevant(len(trial.case.texts) == 1)
    expanded, own = trial.answer["expand"], texts(trial.case)
    width, collated_width = (trial.answer[path]["encoder_hidden_states"].shape[1] for path in ("expand", "collate"))
    try:
        check_rows(expanded, own)
        # A path that trims the padding and one that masks it build the same tokens.
        if width not in (own[0].length, collated_width):
            raise Violation("expanding pads to another width than collating", expected=collated_width, got=width)
    except Violation as violation:
        violation.about = "expand"
        raise


def _same_inputs(one: dict[str, Any], other: dict[str, Any]) -> bool:
    def same(name: str) -> bool:
        is_tensor = isinstance(one[name], torch.Tensor)
        return identical(other[name], one[name]) if is_tensor else bool(one[name] == other[name])

    return one.keys() == other.keys() and all(map(same, one))


@law("conditioning.same-forward", FORWARDS, unless=_no_expand)
def test_both_paths_give_the_same_forward(trial: Forwarding) -> Remark:
    """The forward is the same by the expand path and the collate path.

    Otherwise the gradient depends on how micro-batches happen to line up with samples.

    Usually only one of the paths passes the mask.
    """
    relevant(len(trial.case.texts) == 1)
    collated, expanded = trial.answer[:2]
    comparisons = [
        compare_alone(trial.setup, trial.case.seed, row, against=other.velocity)
        for row, other in zip(expanded.rows, collated.rows, strict=True)
    ]
    if _same_inputs(collated.inputs, expanded.inputs) and worst(comparisons).error > 0:
        raise Violation("identical inputs gave different forwards", expected=0, got=worst(comparisons).error)
    return _judge(expanded, comparisons, "the forward differs between the two paths")


@law("conditioning.padding", FORWARDS, IN_THE_LOOP)
def test_padding_does_not_reach_the_forward(trial: Trial[ConditioningCase | TrainCase, list[Batch]]) -> Remark:
    """A sample's forward in a mixed-length batch equals its forward alone, also if it came padded, by any path.

    Training scores another velocity than sampling used, so the ratio is off before any update.

    Usually a mask is missing on one path, or the model ignores it.
    """
    relevant(isinstance(trial.case, TrainCase) or not mixes_shapes(trial.case))
    return _equals_alone(trial, "a sample's forward differs from its forward alone")


@law("conditioning.batch-size", FORWARDS)
def test_a_forward_does_not_depend_on_the_batch_size(trial: Forwarding) -> Remark:
    """A pair's forward does not depend on the micro-batch size.

    Otherwise tuning the micro-batch size for memory changes what is learned.

    Usually something is computed over the batch, or taken from its first row.
    """
    relevant(not mixes_shapes(trial.case))
    together, alone = trial.answer[0], trial.answer[-1]
    relevant(alone.path == LAST_ROW_ALONE)
    comparison = compare_alone(trial.setup, trial.case.seed, together.rows[-1], against=alone.rows[0].velocity)
    return _judge(together, [comparison], "the last pair's forward changes when it is batched")


@law("conditioning.mixed-shapes", FORWARDS, should=True)
def test_mixed_image_shapes_are_right_or_refused(trial: Forwarding) -> Remark | None:
    """Different image shapes with equal token counts in one micro-batch are right or refused.

    The model takes the first row's positions for all, so portrait and landscape samples bend each other.

    Usually nothing compares the shapes, because the tensors stack without complaint.
    """
    relevant(mixes_shapes(trial.case))
    return None if trial.declined() else _equals_alone(trial, "a sample's forward uses another's image shape")
