"""Times single probes in this process."""

import contextlib
import random
import timeit

import pytest

from tests.commands import checkout
from tests.test_real_trainers import miles_with_an_extra_micro_batch
from trainconform import PackingCase
from trainconform.adapters import MilesDiffusion, Slime
from trainconform.conformance import all_laws
from trainconform.contract.cases.loops import RanksCase
from trainconform.fixtures.probes import packing, plans, ranks
from trainconform.fixtures.sweeps.examination import Examination
from trainconform.fixtures.sweeps.probe import Options, Setup, SharedValues, modes
from trainconform.fixtures.sweeps.trial import Irrelevant, Trial
from trainconform.fixtures.sweeps.watcher import Watcher


@contextlib.contextmanager
def set_up(adapter, probe):
    examination = Examination(adapter, Options(may_fork=True))
    with examination.hosting(probe, "cpu"), SharedValues() as shared:
        policy = modes(examination.host, probe.contract, examination.options)[0]
        yield Setup(examination.host, examination.options, probe, policy, "cpu", shared, Watcher())


@pytest.mark.parametrize(
    ("probe", "count", "target"), [(ranks.FSDP, 4, 0.25), (ranks.LOCKSTEP, 1024, 1)], ids=["4", "1024"]
)
def test_naming_a_deadlock(probe, count, target, benchmark, figure, f, tmp_path):
    with set_up(MilesDiffusion(miles_with_an_extra_micro_batch(tmp_path)), probe) as setup:
        assert probe.observe(setup, RanksCase(4, 4)).run.deadlock is None
        run = benchmark.pedantic(probe.observe, (setup, RanksCase(count, count + 1)), rounds=3).run
    assert f"rank {count - 1} waits in all_gather" in run.deadlock.summary
    figure(f"naming a deadlock of miles_diffusion at {count} ranks", benchmark.stats["median"] / f, "F", at_most=target)


def test_the_harness_grows_no_faster_than_the_packer(figure):
    laws = [law for law in all_laws().values() if law.contract == "packing"]

    def costs(setup, samples):
        lengths = tuple(random.Random(0).choices(range(1, 4097), k=samples))
        case = PackingCase(lengths, tuple(range(samples)), samples, 8, 4096)
        planned = setup.adapter.pack(case)

        def judge():
            trial = Trial(setup.declared, case, plans.read_plan(case, planned, setup.policy(packing.Packing)), None, ())
            for law in laws:
                with contextlib.suppress(Irrelevant):
                    law.judge(trial)

        return [min(timeit.repeat(call, number=1, repeat=5)) for call in (judge, lambda: setup.adapter.pack(case))]

    with set_up(Slime(checkout("slime-bbb198d")), packing.PLANS[0]) as setup:
        (small_harness, small_trainer), (harness, trainer) = costs(setup, 500), costs(setup, 5000)
    figure("harness over slime's packer, 500 samples", small_harness / small_trainer, "×", at_most=2)
    figure(
        "harness over slime's packer, 5,000 samples",
        harness / trainer,
        "×",
        at_most=round(small_harness / small_trainer, 2),
    )
