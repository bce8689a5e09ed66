"""Judges `launch.weight-sync` for a language job: each sample is drawn from the trainer's weights of that moment.

An inference engine has its own copy of the weights. If that copy is not kept up to date, the job samples from an old
policy, and its reward stays flat without any error. The law compares the engine's hidden states and weights with the
trainer's, and checks that its prefix cache does not outlive a sync.
"""

from __future__ import annotations

from trainconform.conformance.launch.language.runs import OUTPUTS_ALONE, finished, hidden_state_error, within
from trainconform.contract.cases.fields import plural
from trainconform.contract.language_job import JobRun, JobSeen, Sample
from trainconform.fixtures.jobs.language.rounding import ROUNDED_WEIGHTS, coarser_precision, is_rounding
from trainconform.fixtures.sweeps.trial import Violation

_OTHER_MODEL = "the samples are not drawn from the model that is trained"


def _require_a_fresh_prefix(sample: Sample) -> None:
    if any(turn.generated.has_a_stale_prefix for turn in sample.turns):
        raise Violation(
            "the engine's prefix cache outlives its weights",
            kind="stale-prefix",
            expected="a cache that is reset with each weight sync",
            got=f"a stale prefix, for {sample}",
            line=sample.request.line,
        )


def _require_the_trainers_outputs(run: JobRun, sample: Sample) -> None:
    """Requires that the sampler's hidden states are those of the trainer's model, up to the sampler's rounding."""
    is_rounded = run.is_exact and any(turn.generated.on_rounded_weights for turn in sample.turns)
    precision = ROUNDED_WEIGHTS if is_rounded else run.precision
    if sample.reported_log_probs:
        precision = coarser_precision(sample.turns[0].hidden, precision)
    if sample.sampling_error is None or is_rounding(sample.sampling_error, precision):
        return
    got = f"{hidden_state_error(sample.sampling_error)}, for {sample}"
    line = sample.request.line
    if any(turn.prompt.is_padded_right for turn in sample.turns):
        summary = "a prompt is padded on the right, so its completion is sampled after the padding"
        raise Violation(summary, kind="padded-right", expected=OUTPUTS_ALONE, got=got, line=line)
    blame = "it has other weights, such as old ones or the base model's, or is given other positions"
    raise Violation(_OTHER_MODEL, kind="other-weights", expected=OUTPUTS_ALONE, got=got, blame=blame, line=line)


def _require_no_stale_weight(sample: Sample) -> None:
    if stale := sample.stale_weights:
        raise Violation(
            _OTHER_MODEL,
            kind="other-weights",
            expected="every weight as the trainer has it",
            got=f"{plural(len(stale), 'other weight')} in the engine, such as {stale[0]}, for {sample}",
            blame="the sync leaves it out, gives it a name that the engine lacks, or sends an old copy",
            line=sample.request.line,
        )


def require_synced_weights(seen: JobSeen) -> None:
    for run in finished(seen):
        with within(seen, run):
            for sample in run.samples:
                _require_a_fresh_prefix(sample)
                _require_the_trainers_outputs(run, sample)
                _require_no_stale_weight(sample)
