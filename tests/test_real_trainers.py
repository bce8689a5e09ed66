"""Tests real trainers from $TRAINCONFORM_CHECKOUTS. Each expected result was reproduced with the trainer's own code."""

import shutil
from importlib.util import find_spec

import pytest

from tests.commands import checkout, trainconform
from tests.forks import examine, with_outcome
from trainconform.adapters import DanceGrpo, FastVideo, FlowFactory, FlowGrpo, Miles, MilesDiffusion, Slime
from trainconform.conformance import all_laws
from trainconform.contract.policies import CONTRACTS
from trainconform.fixtures.sweeps.examination import Examination
from trainconform.fixtures.sweeps.probe import Options
from trainconform.runner.settings import settings_in

MILES_WARNINGS = {
    *("flatten.clear-errors", "conditioning.mixed-shapes", "guidance.missing-negative", "guidance.finite"),
    *("ranks.refuse-together", "advantages.ragged", "advantages.finite", "sigmas.fallback"),
}
FIRST_FLAT_PAIRS = {
    *("flatten.mixed-schedules", "gradient.sample-identity"),
    *("conditioning.padding", "conditioning.expand", "conditioning.same-forward"),
}
SLIME_WARNINGS = {"packing.actionable-refusal", "advantages.finite", "advantages.constant-group"}


@pytest.mark.parametrize(
    ("adapter", "name", "failed", "warned"),
    [
        (MilesDiffusion, "miles_diffusion-2f94834", FIRST_FLAT_PAIRS, MILES_WARNINGS),
        (MilesDiffusion, "miles_diffusion-f752c7f", set(), MILES_WARNINGS),
        (MilesDiffusion, "miles_diffusion-b5944f5", set(), MILES_WARNINGS | {"sigmas.stored"}),
        (Slime, "slime-624b824", {"packing.reachable", "advantages.ragged"}, SLIME_WARNINGS),
        (Slime, "slime-bbb198d", {"advantages.ragged"}, SLIME_WARNINGS),
        (FastVideo, "FastVideo-28268ce", {"prompts.one-rank", "prompts.guards"}, set()),
        (FastVideo, "FastVideo-cab9b30", {"prompts.guards"}, set()),
        (FastVideo, "FastVideo-9f9c8d5", set(), set()),
        *(
            (FlowGrpo, name, {"prompts.guards"}, {"prompts.prefetch", "advantages.finite"})
            for name in ("flow_grpo-ac4c86e", "flow_grpo-188836e", "flow_grpo-c1b1b1f")
        ),
        (DanceGrpo, "DanceGRPO-15cc71d", set(), {"advantages.finite", "advantages.constant-group"}),
        pytest.param(
            *(FlowFactory, "Flow-Factory-a0b2bc5", set(), {"prompts.guards", "advantages.finite"}),
            marks=pytest.mark.skipif(not find_spec("transformers"), reason="needs the extra flow-factory"),
        ),
    ],
)
def test_verdicts(adapter, name, failed, warned):
    checks = examine(
        adapter(checkout(name)), *(contract for contract in CONTRACTS if contract not in ("objective", "launch"))
    )
    assert [with_outcome(checks, outcome) for outcome in ("failed", "warned", "error")] == [failed, warned, set()]


def test_a_fork_with_a_floor_under_its_std_fails_until_that_is_declared():
    adapter, contracts = FlowGrpo(checkout("Flow_GRPO-7dd5b0c")), ("sde", "prompts", "advantages")
    undeclared = examine(adapter, *contracts)
    assert with_outcome(undeclared, "failed") == {"prompts.guards", "advantages.oracle", "advantages.ragged"}
    declared = examine(adapter, *contracts, overrides={"advantages.eps_form": "floor"})
    outcomes = [with_outcome(declared, outcome) for outcome in ("failed", "warned", "error")]
    assert outcomes == [{"prompts.guards"}, {"prompts.prefetch", "advantages.finite"}, set()]


@pytest.mark.skipif(not find_spec("megatron"), reason="needs megatron-core")
def test_miles_is_offered_nothing_that_its_parser_refuses():
    checks = examine(Miles(checkout("miles-31f1ca9")), "objective.critic")
    assert checks["objective.critic"].outcome == "passed"


def test_fastvideos_first_sampler_splits_the_smallest_group_unless_declared_scattered():
    adapter = FastVideo(checkout("FastVideo-28268ce"))
    case = examine(adapter, "prompts")["prompts.one-rank"].failure.case
    assert case.startswith("N = 2 prompts, W = 2 ranks, B = 2 samples a rank, k = 2 repeats")
    scattered = examine(adapter, "prompts", overrides={"prompts.placement": "scattered"})
    assert with_outcome(scattered, "failed") == {"prompts.guards"}


def test_fastvideo_leaves_a_rank_empty():
    check = examine(FastVideo(checkout("FastVideo-cab9b30")), "prompts.guards")["prompts.guards"]
    assert check.failure.case.startswith("N = 1 prompt, W = 2 ranks, B = 1 sample a rank, k = 1 repeat")


def test_slime_is_found_by_its_source_and_fails_on_three_samples(tmp_path):
    done = trainconform(
        "run", "--source", checkout("slime-624b824"), "--select=packing", "--effort=quick", cwd=tmp_path
    )
    failure = done.checks["packing.reachable"]["failure"]
    assert failure["case"].startswith("3 samples") and failure["case"].endswith("2 ranks")
    assert (failure["where"]["file"], failure["where"]["line"]) == ("slime/utils/dp_schedule.py", 172)


def test_miles_runs_on_spawned_ranks_too():
    examination = Examination(MilesDiffusion(checkout("miles_diffusion-b5944f5")), Options(effort="quick"))
    assert examination.check(all_laws()["ranks.gradient"]).outcome == "passed"


def miles_with_an_extra_micro_batch(folder):
    """Writes a copy of miles_diffusion whose last rank also gets the remainder, and whose count guard never fires."""
    shutil.copytree(checkout("miles_diffusion-f752c7f") / "miles", folder / "miles")
    file = folder / "miles/utils/train_data_utils.py"
    text = file.read_text().replace("if any(counts != local_microbatch_counts", "if any(False")
    shards = "        shards: list"
    file.write_text(text.replace(shards, f"        rank_pairs[-1] += train_data[pairs_per_rank * dp_size :]\n{shards}"))
    return folder


def test_miles_with_an_extra_micro_batch_and_no_guard_deadlocks(tmp_path):
    check = examine(MilesDiffusion(miles_with_an_extra_micro_batch(tmp_path)), "ranks.same-collectives")[
        "ranks.same-collectives"
    ]
    assert check.message.startswith("deadlock at step 0")
    assert "rank 1 waits in all_gather at miles/backends/fsdp_utils/actor.py:" in check.message


@pytest.mark.skipif(bool(find_spec("peft")), reason="needs an environment without peft")
def test_without_peft_the_launches_are_an_error_that_names_the_extra(tmp_path):
    done = trainconform("run", "--source", checkout("miles_diffusion-b0ab82a"), "--select=launch,split", cwd=tmp_path)
    assert (done.status, [launch["outcome"] for launch in done.report["launches"]]) == (3, ["error"] * 6)
    assert "[miles-diffusion]" in done.out


def test_init_names_the_launches_that_can_be_driven_and_their_sizes(tmp_path):
    pytest.importorskip("peft")
    fork = shutil.copytree(
        checkout("miles_diffusion-b5944f5"), tmp_path / "fork", ignore=shutil.ignore_patterns(".git")
    )
    assert "ltx23-sglang.sh is not covered" in trainconform("init", cwd=fork).out
    settings = settings_in(fork).load()
    assert len(settings.launches) == 3
    assert [(scenario.ranks, scenario.prompts, scenario.repeats) for scenario in settings.scenarios] == [
        (4, 32, 16),
        (2, 8, 16),
        (4, 48, 16),
    ]


def test_a_tile_of_the_whole_window_is_no_fault_of_the_micro_batch_size(tmp_path):
    pytest.importorskip("peft")
    options = "--select=launch", "--launch=scripts/run-diffusion-grpo-ocr.sh"
    done = trainconform("run", "--source", checkout("miles_diffusion-70ded66"), *options, cwd=tmp_path)
    assert not done.ids("failed") and "its tile has one side only" in done.out
