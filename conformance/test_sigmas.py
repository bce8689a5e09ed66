"""The scheduler's table on the training side."""

import math

from trainconform.contract.cases.pairs import SigmasCase
from trainconform.fixtures.engine.checks import law
from trainconform.fixtures.engine.trial import Trial, Violation, relevant
from trainconform.fixtures.models.tolerance import FP32_EPS
from trainconform.fixtures.probes.sigmas import TABLES, Table, stored
from trainconform.reference import sigmas as oracle

Lookup = Trial[SigmasCase, Table]


def _compare(trial: Lookup, rounding: float) -> None:
    timesteps, sigmas = (None if table is None else table.tolist() for table in stored(trial.case))
    relevant(timesteps)
    assert timesteps is not None
    if trial.answer[0] != timesteps:
        raise Violation("the timesteps were changed", expected=timesteps, got=trial.answer[0])
    got, expected = trial.answer[1], oracle.table(timesteps, sigmas, trial.case.num_train_timesteps)
    close = (math.isclose(one, other, rel_tol=rounding) for one, other in zip(got, expected, strict=True))
    if len(got) != len(expected) or not all(close):
        raise Violation("training uses other sigmas than sampling did", expected=expected, got=got)


@law("sigmas.stored", TABLES)
def test_stored_tables_are_used_as_they_are(trial: Lookup) -> None:
    """Stored sigmas and timesteps are used as they are, also where σ is not t/1000.

    With other sigmas than the sampler's the first ratio is not 1, and clipping discards good pairs.

    Usually the sigmas are always rebuilt from the timesteps.
    """
    relevant(trial.case.stored != "none")
    _compare(trial, rounding=0)


@law("sigmas.fallback", TABLES)
def test_absent_sigmas_come_from_the_timesteps(trial: Lookup) -> None:
    """Without stored sigmas, they are timesteps / num_train_timesteps and then one zero.

    Without the final zero the last step has no σ′, and with another divisor every σ is wrong.

    Usually 1000 is written out in place of the scheduler's value.
    """
    relevant(trial.case.stored == "none")
    _compare(trial, rounding=2 * FP32_EPS)


@law("sigmas.guards", TABLES)
def test_a_payload_without_timesteps_is_refused(trial: Lookup) -> None:
    """A payload without timesteps is refused.

    Otherwise training falls back on some default schedule that the rollouts never used.

    Usually a `.get()` with a default stands where the check was.
    """
    relevant(trial.case.timesteps == 0)
    trial.must_refuse("a payload without timesteps")
