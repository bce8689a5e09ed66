"""Real trainers, from checkouts under $TRAINCONFORM_CHECKOUTS. What is expected was reproduced with their own code."""

import shutil

import pytest

from tests.commands import checkout, trainconform
from tests.forks import examine, with_outcome
from trainconform.adapters import FastVideo, FlowGrpo, MilesDiffusion, Slime
from trainconform.conformance import all_laws
from trainconform.fixtures.engine.examination import Examination
from trainconform.fixtures.engine.probe import Options

MILES_WARNINGS = {
    *("flatten.clear-errors", "conditioning.mixed-shapes", "guidance.missing-negative", "guidance.finite"),
    *("ranks.refuse-together", "advantages.ragged", "advantages.finite"),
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
        (MilesDiffusion, "miles_diffusion-b5944f5", set(), MILES_WARNINGS),
        (Slime, "slime-624b824", {"packing.reachable", "advantages.ragged"}, SLIME_WARNINGS),
        (Slime, "slime-bbb198d", {"advantages.ragged"}, SLIME_WARNINGS),
        (FastVideo, "FastVideo-28268ce", {"prompts.one-rank", "prompts.guards"}, set()),
        (FastVideo, "FastVideo-cab9b30", {"prompts.guards"}, set()),
        (FastVideo, "FastVideo-9f9c8d5", set(), set()),
        (FlowGrpo, "flow_grpo-ac4c86e", {"prompts.guards"}, {"prompts.prefetch", "advantages.finite"}),
    ],
)
def test_verdicts(adapter, name, failed, warned):
    checks = examine(adapter(checkout(name)))
    assert [with_outcome(checks, outcome) for outcome in ("failed", "warned", "error")] == [failed, warned, set()]


def test_fastvideos_first_sampler_splits_the_smallest_group_unless_declared_scattered():
    adapter = FastVideo(checkout("FastVideo-28268ce"))
    case = examine(adapter, "prompts")["prompts.one-rank"].failure.case
    assert case.startswith("N = 2 prompts, W = 2 ranks, B = 2 samples a rank, k = 2 repeats")
    scattered = examine(adapter, "prompts", overrides={"prompts.placement": "scattered"})
    assert with_outcome(scattered, "failed") == {"prompts.guards"}


def test_fastvideo_leaves_a_rank_empty_and_accepts_negative_repeats():
    check = examine(FastVideo(checkout("FastVideo-cab9b30")), "prompts.guards")["prompts.guards"]
    assert "k = -1" in check.failure.case
    assert "N = 1 prompt, W = 2 ranks, B = 1 sample a rank, k = 1 repeat" in check.also[0]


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
    """The last rank also gets the remainder, and the count guard never fires."""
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
