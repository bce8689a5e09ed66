"""Judges `launch.on-policy` for objectives other than GRPO, which have no log-probs or ratios to compare.

Each row of a trained forward is traced back to its sample. The oracle then runs the row's latent and time with the
conditioning that the sample was drawn with. If the trainer's output differs, the trainer has given the model another
text or image, or has other weights.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from trainconform.conformance.judging import tolerance
from trainconform.conformance.launch.diffusion.rows import TrainedRow, trained_rows, wrong_input_image
from trainconform.contract.launches import Round, RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Step
from trainconform.fixtures import oracle
from trainconform.fixtures.checkpoints.diffusion.labels import prompt_in
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.sweeps.trial import flag
from trainconform.reference.gradient import Scorer


def _oracles_outputs(scorer: Scorer, rows: Sequence[TrainedRow]) -> torch.Tensor:
    """Runs each row's latent and time under the text that its sample was drawn with, without any padding."""
    texts = [row.text for row in rows if row.text]
    batches = defaultdict(list)
    for index, (row, text) in enumerate(zip(rows, texts, strict=True)):
        batches[row.forward.network, text.length].append(index)
    model = scorer.model.with_wide_time()
    outputs: dict[int, torch.Tensor] = {}
    for (network, _), batch in batches.items():
        latents = torch.stack([rows[index].latent for index in batch])
        times = [rows[index].time for index in batch]
        batch_texts = [texts[index] for index in batch]
        velocities = scorer.family.velocity(model, latents, times, batch_texts, network, scorer.dynamics)
        outputs |= zip(batch, velocities, strict=True)
    return torch.stack([outputs[index] for index in range(len(rows))])


def _cause(run: RunSeen, row: TrainedRow) -> str:
    """Says what is wrong with the inputs of a row whose output is wrong."""
    family = diffusion(run.recipe.family)
    prompt = prompt_in(family.texts_in(row.forward.inputs).embeds[row.place])
    if prompt not in (None, row.sample.prompt):
        return f"it has the text of {prompt!r}, and was drawn for {row.sample.prompt!r}"
    general_cause = "its conditioning, or the model's weights or settings, are not the sampler's"
    return wrong_input_image(family, row.forward, row.place, row.sample) or general_cause


def require_row_outputs(run: RunSeen, rollout: Round, step: Step) -> tolerance.Comparison | None:
    """Flags a step whose outputs are not the oracle's. Returns the comparison, or None if there is no row to judge."""
    rows = [row for row in trained_rows(run, rollout, step.forwards) if row.text]
    if not rows:
        return None
    precision = run.recipe.precision
    with torch.no_grad():
        scorers = oracle.exact_and_rounded_scorers(run.recipe, run.declared, step.weights, rollout.seen.device)
        exact, rounded = (_oracles_outputs(scorer, rows) for scorer in scorers)
    got = torch.stack([row.output for row in rows])
    comparison = tolerance.compare(got, exact, rounded, tolerance.MARGINS[precision])
    if not comparison.holds:
        errors = (got - exact.cpu()).flatten(1).norm(dim=1).nan_to_num(torch.inf)
        worst_row = rows[int(errors.argmax())]
        summary = "a trained row's output is not that of its own sample"
        blame = f"{worst_row}: {_cause(run, worst_row)}"
        violation = comparison.violation(summary, blame, kind="outputs", drift=tolerance.DRIFTS[precision])
        violation.line = worst_row.forward.line
        flag(violation)
    return comparison
