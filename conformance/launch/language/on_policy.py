"""Judges `launch.on-policy` for a language job: a sample gives in the trainer's forwards what it gives alone.

Padding, masks, positions, images, the temperature and dropout can each make it give something else. The job then trains
on other log-probs than those of the policy that drew the sample. Each row's hidden states are compared with those of
its sample alone, and where they differ, the forward's inputs are searched for the cause.
"""

from __future__ import annotations

from collections.abc import Iterator

from trainconform.conformance.judging.tolerance import best_factor
from trainconform.conformance.launch.language.runs import OUTPUTS_ALONE, finished, hidden_state_error, quoted, within
from trainconform.contract.cases.fields import plural
from trainconform.contract.language_job import JobRun, JobSeen, Row
from trainconform.contract.lazy import torch
from trainconform.contract.trace.language import DropoutAsked, ImagesProcessed
from trainconform.fixtures.jobs.language.rounding import is_rounding
from trainconform.fixtures.sweeps.trial import Remark, Violation, flag

# An adapter's dropout touches only what has been learned so far. Up to this share it is the usual setting.
_USUAL_ADAPTER_DROPOUT = 0.1


def _differences_in_inputs(run: JobRun, row: Row) -> Iterator[tuple[str, str]]:
    """Yields a kind and a summary for each way in which a forward's inputs differ from the sample's request."""
    inputs = row.forward.inputs
    prompt = row.sample.prompt
    ids = inputs["input_ids"][row.row].tolist()
    mask = inputs.get("attention_mask")
    attended = mask[row.row].bool().tolist() if mask is not None and mask.ndim == 2 else [True] * len(ids)
    # The sample lies in the columns from `first` to `last`.
    first = row.start - len(prompt.tokens)
    last = row.columns[-1] if row.columns else first
    if first < 0 or tuple(ids[first : row.start]) != prompt.tokens:
        if ids[row.start - 1] == row.sample.request.decoding.pad_token:
            yield "padding-inside", "padding lies between the prompt and the completion"
        else:
            yield "other-prompt", "a completion is trained after other tokens than its prompt"
        return
    if before := [token for token, is_attended in zip(ids[:first], attended, strict=False) if is_attended]:
        if len(set(before)) == 1:
            yield "padding-attended", f"the prompt's padding is attended to ({plural(len(before), 'token')})"
        elif "position_ids" not in inputs:
            yield "more-attended", f"a sample attends to what lies before its prompt: {quoted(run, before)}"
    if hidden := [ids[column] for column in range(first, last + 1) if not attended[column]]:
        yield "tokens-hidden", f"the attention mask hides {quoted(run, hidden)} of the sample's own tokens"
    if prompt.images and "pixel_values" not in inputs:
        yield "no-images", "a sample is trained without its images"
    processed = next((event.inputs for event in run.trace.all(ImagesProcessed) if event.key == prompt.images), {})
    # The processor's other outputs with an entry for each token, such as token types, mark where the images are.
    for name, value in processed.items():
        if value.shape == processed["input_ids"].shape and name != "attention_mask":
            given = inputs[name][row.row, first : row.start] if name in inputs else None
            if given is None or not torch.equal(given[: value.shape[1]], value[0]):
                yield "image-markers", f"the images' markers in `{name}` are not where the images are"
    positions = inputs.get("position_ids")
    if positions is not None and positions.ndim == 2:
        given = positions[row.row % len(positions), first : last + 1]
        if given.tolist() != list(range(len(given))):
            yield "positions", "a sample has other positions than it was sampled at"


def _possible_causes(row: Row) -> Iterator[str]:
    """Yields what can explain wrong outputs where no input is seen to be wrong."""
    if row.sample.prompt.images:
        yield "its images are another prompt's"
    if row.start > len(row.sample.prompt.tokens) and "position_ids" not in row.forward.inputs:
        yield "its padding shifts positions that this model counts absolutely"
    yield "the model has other weights or adds noise"


def _require_outputs_alone(run: JobRun, row: Row, *, is_trained: bool) -> None:
    if row.error is None or is_rounding(row.error, run.precision):
        return
    blame = ""
    if difference := next(_differences_in_inputs(run, row), None):
        kind, summary = difference
    elif is_trained:
        kind, summary = "other-outputs", "a trained row's outputs are not those of its sample alone"
        blame = f"its tokens are right, so {', or '.join(_possible_causes(row))}"
    else:
        # A forward without a gradient whose inputs are right is left to launch.reference.
        return
    if not is_trained:
        summary += ", in the forward for the old or the reference log-probs"
    got = f"{hidden_state_error(row.error)}, for {row.sample}"
    raise Violation(summary, kind=kind, expected=OUTPUTS_ALONE, got=got, blame=blame, line=row.forward.line)


def _require_the_samplers_temperature(run: JobRun) -> None:
    """Requires that the trainer divides its logits by the sampler's temperature, which hidden states cannot show.

    At another temperature, each token's gradient gains a part along that of the entropy, in proportion to the token's
    weight. A real entropy bonus is not proportional to the weights.
    """
    first_step = run.steps[0].trained
    if not (run.is_exact and first_step):
        return
    weights = torch.cat([trained.weights for trained in first_step])
    entropy_weights = torch.cat([trained.entropy_weights for trained in first_step])
    if not (weights.any() and entropy_weights.norm() > 1e-3 * weights.norm()):
        return
    slope = best_factor(entropy_weights, weights)
    if (entropy_weights - slope * weights).norm() < 0.4 * entropy_weights.norm():
        raise Violation(
            "the log-probs are taken at another temperature than the samples",
            kind="temperature",
            expected=f"the logits divided by {first_step[0].sample.request.decoding.temperature:g}, as in the sampler",
            got="a higher one" if slope < 0 else "a lower one",
            line=first_step[0].rows[0].forward.line,
        )


def _dropout_violations(run: JobRun) -> Iterator[Violation]:
    has_ratios = not run.is_on_policy
    for share, is_of_an_adapter in sorted(set(run.trace.all(DropoutAsked)), key=lambda event: event.is_of_an_adapter):
        # Without ratios, an adapter's dropout is a regulariser like any other.
        if is_of_an_adapter and not (has_ratios or run.options.disables_dropout):
            continue
        is_mild = is_of_an_adapter and share <= _USUAL_ADAPTER_DROPOUT
        yield Violation(
            f"dropout is on in the {'adapter' if is_of_an_adapter else 'model'}, so no two forwards of a sample agree",
            kind="adapter-dropout" if is_of_an_adapter else "dropout",
            expected="none, as the options say" if run.options.disables_dropout else "none",
            got=share,
            line=next((trained.rows[0].forward.line for _, trained in run.all_trained()), None),
            only_warns=is_mild and not run.options.disables_dropout,
        )


def require_on_policy(seen: JobSeen) -> Remark:
    for run in finished(seen):
        with within(seen, run):
            for row in (row for _, trained in run.all_trained() for row in trained.rows):
                _require_outputs_alone(run, row, is_trained=True)
            for row in run.no_grad_rows:
                _require_outputs_alone(run, row, is_trained=False)
            _require_the_samplers_temperature(run)
    # Dropout comes last, since even a violation that only warns ends the law.
    with within(seen, seen.exact):
        for violation in sorted(_dropout_violations(seen.exact), key=lambda violation: violation.only_warns):
            flag(violation)
    rows = (row for _, trained in seen.exact.all_trained() for row in trained.rows)
    largest = max((float(row.error.max()) for row in rows if row.error is not None and len(row.error)), default=0.0)
    return Remark(largest, f"the hidden states are within {largest:.2g} of each sample's alone")
