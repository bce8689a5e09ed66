"""The laws of the `sigmas` contract, in which a trainer recovers the noise levels that its rollouts were sampled at.

A step's log-prob depends on its noise level σ and on the next one, σ′. With other values than the sampler's, the ratio
is not 1 even before the first update. The payload, which carries the train pairs to the training loop, may store the
sigmas or only the timesteps, and the laws try both.
"""

import math
from functools import partial

from trainconform.conformance.judging.tolerance import FP32_EPS
from trainconform.contract.cases.pairs import SigmasCase
from trainconform.contract.policies import Sigmas
from trainconform.fixtures.probes.sigmas import TABLES, Table, stored
from trainconform.fixtures.sweeps.checks import law
from trainconform.fixtures.sweeps.trial import Trial, Violation, flag, relevant
from trainconform.reference import sigmas as oracle
from trainconform.reference.objection import Objection

Lookup = Trial[SigmasCase, Table]


def _require_the_samplers_tables(trial: Lookup) -> None:
    timesteps, sigmas = (None if table is None else table.tolist() for table in stored(trial.case))
    relevant(timesteps)
    assert timesteps is not None
    got_timesteps, got = trial.answer
    if got_timesteps != timesteps:
        flag(Violation("the timesteps were changed", kind="timesteps", expected=timesteps, got=got_timesteps))
    policy = trial.policy(Sigmas)
    expected = oracle.table(timesteps, sigmas, trial.case.num_train_timesteps, policy)
    rounding = 0 if sigmas and policy.source == "stored" else 2 * FP32_EPS
    starts_right = len(got) >= len(expected) and all(map(partial(math.isclose, rel_tol=rounding), got, expected))
    if starts_right and got[len(expected) :] == [0] and timesteps[-1] == 0:
        # No step reads that zero, so it does no harm.
        raise Violation(
            "the table ends in a second zero", kind="second-zero", expected=expected, got=got, only_warns=True
        )
    if not starts_right or len(got) != len(expected):
        raise Violation("training uses other sigmas than sampling did", kind="sigmas", expected=expected, got=got)


@law("sigmas.stored", TABLES)
def test_stored_tables_are_used_as_they_are(trial: Lookup) -> None:
    """Stored timesteps are used as they are, and under the source `stored` so are sigmas that are not t/1000.

    With other sigmas than the sampler's the first ratio is not 1, and clipping discards good pairs.

    Usually the sigmas are always rebuilt from the timesteps.
    """
    relevant(trial.case.stored != "none")
    _require_the_samplers_tables(trial)


@law("sigmas.fallback", TABLES)
def test_absent_sigmas_come_from_the_timesteps(trial: Lookup) -> None:
    """Absent sigmas are refused, or under `fallback` are timesteps / num_train_timesteps, ending in one zero.

    Without the final zero the last step has no σ′, and with another divisor every σ is wrong.

    Usually 1000 is written out in place of the scheduler's value.
    """
    relevant(trial.case.stored == "none")
    if trial.policy(Sigmas).absent == "refuse" and trial.case.timesteps:
        trial.must_refuse(Objection("no-sigmas", "a payload without sigmas"))
    else:
        _require_the_samplers_tables(trial)


@law("sigmas.guards", TABLES)
def test_a_payload_without_timesteps_is_refused(trial: Lookup) -> None:
    """A payload without timesteps is refused.

    Otherwise training falls back on some default schedule that the rollouts never used.

    Usually a `.get()` with a default stands where the check was.
    """
    relevant(trial.case.timesteps == 0)
    trial.must_refuse(Objection("no-timesteps", "a payload without timesteps"))
