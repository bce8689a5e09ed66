"""A missing guard blocks a merge only if one of the user's launches may meet it."""

import pytest

from tests.broken.samples import NO_DATA_GUARD, SLICED
from tests.commands import FORK, committed, trainconform
from tests.forks import claiming, write_fork

EMPTY_SHARDS = ("pairs", "if share == 0:", "if False:")
SCENARIO = '[[scenarios]]\nname = "ours"\nranks = {}\nprompts = 4\nrepeats = 2\n'


def check_of(law, fork, settings=""):
    (fork / "trainconform.toml").write_text(settings)
    done = trainconform("run", *FORK, "--effort=quick", f"--select={law}", cwd=fork)
    assert done.status == (done.checks[law]["outcome"] == "failed"), done
    return done.checks[law]


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ("", "failed"),
        (SCENARIO.format(2), "warned"),
        (SCENARIO.format(2) + "dataset-size = 4", "warned"),
        (SCENARIO.format(2) + "dataset-size = 3", "failed"),
    ],
)
def test_short_data_fails_unless_the_known_sizes_rule_it_out(settings, outcome, tmp_path):
    fork = claiming(write_fork(tmp_path, NO_DATA_GUARD, SLICED), "prompts")
    check = check_of("prompts.guards", fork, settings)
    assert check["outcome"] == outcome and "accepted fewer prompts" in check["message"]


def test_the_launches_are_read_even_where_no_launch_law_is_selected(tmp_path):
    check = check_of("split.guards", write_fork(tmp_path, EMPTY_SHARDS))
    assert check["outcome"] == "warned" and "none of your launches" in check["message"]


def test_one_job_that_meets_the_guard_is_enough(tmp_path):
    assert check_of("split.guards", write_fork(tmp_path, EMPTY_SHARDS), SCENARIO.format(16))["outcome"] == "failed"


def test_an_excused_guard_hides_no_later_failure_of_its_law(tmp_path):
    refuses_valid_input = ("pairs", "if share == 0:", "if share == 1 and ranks > 2:")
    fork = claiming(write_fork(tmp_path, refuses_valid_input), "split")
    check = check_of("split.guards", fork, SCENARIO.format(2))
    assert check["outcome"] == "failed" and "refused a valid input" in check["message"]


@pytest.mark.parametrize(
    "edit",
    [('"${GPUS:-8}"', '"$(nvidia-smi -L | wc -l)"'), ("--prompts 32", "--prompts $(cat prompts.txt)")],
    ids=["ranks", "options"],
)
def test_a_launch_whose_sizes_cannot_be_read_may_meet_any_guard(edit, tmp_path):
    fork = write_fork(tmp_path, EMPTY_SHARDS, ("launch", *edit))
    assert check_of("split.guards", fork, SCENARIO.format(2))["outcome"] == "failed"


def test_a_change_that_lets_a_launch_meet_a_guard_does_not_inherit_it(tmp_path):
    fork = committed(write_fork(tmp_path, EMPTY_SHARDS))
    script = fork / "forked_trainer/launch.sh"
    script.write_text(script.read_text().replace("--prompts 32 --group-size 16", "--prompts 1 --group-size 2"))
    done = trainconform("run", *FORK, "--effort=quick", "--select=split.guards", "--against=main", cwd=fork)
    assert done.ids("failed") == {"split.guards"}, done


def test_an_excused_guard_only_warns_when_it_is_replayed(tmp_path):
    check = check_of("split.guards", claiming(write_fork(tmp_path, EMPTY_SHARDS), "split"), SCENARIO.format(2))
    replayed = trainconform("replay", f"conformance-report/{check['case_file']}", cwd=tmp_path)
    assert replayed.status == 0 and "WARNED split.guards" in replayed.out
