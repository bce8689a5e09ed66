"""Whether the sampler, the trained forwards and the reference model give what each sample gives alone."""

from __future__ import annotations

from collections.abc import Iterator

from trainconform.conformance.launch.language.runs import finished, quoted, within
from trainconform.contract.cases.fields import plural
from trainconform.contract.language_job import JobRun, JobSeen, Row
from trainconform.contract.lazy import torch
from trainconform.contract.policies import Launch
from trainconform.contract.trace.language import DropoutAsked, ImagesProcessed
from trainconform.fixtures.jobs.language.rounding import ROUNDED_WEIGHTS, is_rounding, of_an_engine
from trainconform.fixtures.sweeps.trial import Remark, Violation, flag

_ALONE = "the outputs of that sample alone, on the weights of that moment"
# An adapter's dropout touches only what has been learned so far. Up to this share it is the usual setting.
_USUAL_ADAPTER_DROPOUT = 0.1


def _off_by(error: torch.Tensor) -> str:
    return (
        f"hidden states that are off by up to {float(error.max()):.0%}"
        if error.max() >= 0.01
        else "other hidden states"
    )


def _differences_in_inputs(run: JobRun, row: Row) -> Iterator[tuple[str, str]]:
    """How the forward's inputs for a sample are not those of its request: a kind, and words."""
    inputs, prompt = row.forward.inputs, row.sample.prompt
    ids, mask = inputs["input_ids"][row.row].tolist(), inputs.get("attention_mask")
    attended = mask[row.row].bool().tolist() if mask is not None and mask.ndim == 2 else [True] * len(ids)
    first, pad = row.start - len(prompt.tokens), row.sample.request.decoding.pad_token
    if first < 0 or tuple(ids[first : row.start]) != prompt.tokens:
        if ids[row.start - 1] == pad:
            yield "padding-inside", "padding lies between the prompt and the completion"
        else:
            yield "other-prompt", "a completion is trained after other tokens than its prompt"
        return
    if before := [token for token, is_attended in zip(ids[:first], attended, strict=False) if is_attended]:
        if len(set(before)) == 1:
            yield "padding-attended", f"the prompt's padding is attended to ({plural(len(before), 'token')})"
        elif "position_ids" not in inputs:
            yield "more-attended", f"a sample attends to what lies before its prompt: {quoted(run, before)}"
    last = row.columns[-1] if row.columns else first
    if hidden := [ids[column] for column in range(first, last + 1) if not attended[column]]:
        yield "tokens-hidden", f"the attention mask hides {quoted(run, hidden)} of the sample's own tokens"
    if prompt.images and "pixel_values" not in inputs:
        yield "no-images", "a sample is trained without its images"
    alone = next((event.inputs for event in run.trace.all(ImagesProcessed) if event.key == prompt.images), {})
    for name, value in alone.items():
        if value.shape == alone["input_ids"].shape and name != "attention_mask":
            given = inputs[name][row.row, first : row.start] if name in inputs else None
            if given is None or not torch.equal(given[: value.shape[1]], value[0]):
                yield "image-markers", f"the images' markers in `{name}` are not where the images are"
    positions = inputs.get("position_ids")
    if positions is not None and positions.ndim == 2:
        given = positions[row.row % len(positions), first : last + 1]
        if given.tolist() != list(range(len(given))):
            yield "positions", "a sample has other positions than it was sampled at"


def _require_outputs_alone(run: JobRun, row: Row, *, is_trained: bool) -> None:
    """A forward without a gradient whose inputs are right is left to the law of the reference model."""
    if row.error is None or is_rounding(row.error, run.precision):
        return
    found = next(_differences_in_inputs(run, row), None)
    if found is None and not is_trained:
        return
    padded = row.start > len(row.sample.prompt.tokens) and "position_ids" not in row.forward.inputs
    causes = ["its images are another prompt's"] * bool(row.sample.prompt.images)
    causes += ["its padding shifts positions that this model counts absolutely"] * padded
    kind, summary = found or ("other-outputs", "a trained row's outputs are not those of its sample alone")
    raise Violation(
        summary + ("" if is_trained else ", in the forward for the old or the reference log-probs"),
        kind=kind,
        expected=_ALONE,
        got=f"{_off_by(row.error)}, for {row.sample}",
        blame=""
        if found
        else f"its tokens are right, so {', or '.join([*causes, 'the model has other weights or adds noise'])}",
        line=row.forward.line,
    )


def _require_the_samplers_temperature(run: JobRun) -> None:
    """At another temperature each token's gradient gains a part along the entropy's, in proportion to its weight."""
    first = run.steps[0].trained
    if not (run.is_exact and first):
        return
    weights, entropy = (
        torch.cat([getattr(trained, name) for trained in first]) for name in ("weights", "entropy_weights")
    )
    if weights.any() and entropy.norm() > 1e-3 * weights.norm():
        slope = float(weights @ entropy / weights.square().sum())
        if (entropy - slope * weights).norm() < 0.4 * entropy.norm():
            sampled_at = first[0].sample.request.decoding.temperature
            summary, got = (
                "the log-probs are taken at another temperature than the samples",
                "higher" if slope < 0 else "lower",
            )
            expected = f"the logits divided by {sampled_at:g}, as in the sampler"
            raise Violation(
                summary, kind="temperature", expected=expected, got=f"a {got} one", line=first[0].rows[0].forward.line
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
            expected=f"none{', as the options say' * run.options.disables_dropout}",
            got=share,
            line=next((trained.rows[0].forward.line for _, trained in run.all_trained()), None),
            only_warns=is_mild and not run.options.disables_dropout,
        )


def require_on_policy(seen: JobSeen) -> Remark:
    for run in finished(seen):
        with within(seen, run):
            for row in (row for _, trained in run.all_trained() for row in trained.rows):
                _require_outputs_alone(run, row, is_trained=True)
            for row in run.untracked_rows:
                _require_outputs_alone(run, row, is_trained=False)
            _require_the_samplers_temperature(run)
    # Last, since a mere warning ends the law.
    with within(seen, seen.exact):
        for violation in sorted(_dropout_violations(seen.exact), key=lambda violation: violation.only_warns):
            flag(violation)
    rows = (row for _, trained in seen.exact.all_trained() for row in trained.rows)
    largest = max((float(row.error.max()) for row in rows if row.error is not None and len(row.error)), default=0.0)
    return Remark(largest, f"the hidden states are within {largest:.2g} of each sample's alone")


def require_the_trainers_weights(seen: JobSeen) -> None:
    for run in finished(seen):
        with within(seen, run):
            for sample in run.samples:
                is_rounded = run.is_exact and any(turn.generated.on_rounded_weights for turn in sample.turns)
                precision = ROUNDED_WEIGHTS if is_rounded else run.precision
                if sample.reported_log_probs:
                    precision = of_an_engine(sample.turns[0].hidden, precision)
                if any(turn.generated.has_a_stale_prefix for turn in sample.turns):
                    summary, got = "the engine's prefix cache outlives its weights", f"a stale prefix, for {sample}"
                    expected = "a cache that is reset with each weight sync"
                    raise Violation(summary, kind="stale-prefix", expected=expected, got=got, line=sample.request.line)
                if sample.sampling_error is not None and not is_rounding(sample.sampling_error, precision):
                    is_padded_right = any(turn.prompt.is_padded_right for turn in sample.turns)
                    cause = "it has other weights, such as old ones or the base model's, or is given other positions"
                    raise Violation(
                        "a prompt is padded on the right, so its completion is sampled after the padding"
                        if is_padded_right
                        else "the samples are not drawn from the model that is trained",
                        kind="padded-right" if is_padded_right else "other-weights",
                        expected=_ALONE,
                        got=f"{_off_by(sample.sampling_error)}, for {sample}",
                        blame="" if is_padded_right else cause,
                        line=sample.request.line,
                    )
                if stale := sample.stale_weights:
                    raise Violation(
                        "the samples are not drawn from the model that is trained",
                        kind="other-weights",
                        expected="every weight as the trainer has it",
                        got=f"{plural(len(stale), 'other weight')} in the engine, such as {stale[0]}, for {sample}",
                        blame="the sync leaves it out, gives it a name that the engine lacks, or sends an old copy",
                        line=sample.request.line,
                    )


def require_the_reference(seen: JobSeen) -> Remark:
    expected = "the model that the job began with"
    if seen.declared.policy(Launch).reference == "moving":
        return Remark(0, "it is declared to move", unjudged={"the reference model": "it is declared to move"})
    hint = "if it is meant to move, declare it with --set launch.reference=moving"
    for run in (run for run in finished(seen) if run.is_exact):
        if run.options.reference_mixing:
            expected = f"that model, moved as {run.options.flag('reference_mixing')} says"
        with within(seen, run):
            for row in run.untracked_rows:
                if row.computed_on == {"bare model"}:
                    summary, got = (
                        "the reference is the bare model",
                        "that model without the adapter that it began with",
                    )
                    blame = "so the KL term is above 0 from the first step, and pulls the adapter back to nothing"
                    raise Violation(
                        summary, kind="bare-model", expected=expected, got=got, blame=blame, line=row.forward.line
                    )
                if not row.computed_on and row.error is not None:
                    summary = "the reference model is neither the one that the job began with nor the policy"
                    got = f"{_off_by(row.error)}, for {row.sample} before step {row.step}"
                    raise Violation(
                        summary, kind="moved", expected=expected, got=got, blame=hint, line=row.forward.line
                    )
            measured = {row.sample for row in run.untracked_rows if "reference" in row.computed_on}
            for _, trained in run.all_trained() if run.options.kl_beta else ():
                if trained.has_gradient.any() and trained.sample not in measured:
                    lines = [row.forward.line for row in run.untracked_rows if row.sample is trained.sample]
                    summary = "the KL term is not measured against the model that the job began with"
                    got = f"{'only the policy itself' if lines else 'no forward of it'}, for {trained.sample}"
                    line = lines[-1] if lines else trained.loss_line
                    raise Violation(
                        summary, kind="follows-the-policy", expected=expected, got=got, blame=hint, line=line
                    )
    was_seen = any(row.computed_on == {"reference"} for row in seen.exact.untracked_rows)
    why = "none but the policy itself was seen; if the job has a KL term, give `job.options.kl-beta`"
    unjudged = {"the reference model": why} if seen.exact.options.kl_beta is None and not was_seen else {}
    return Remark(0, "every forward without a gradient is the policy's or the reference model's", unjudged=unjudged)
