"""Tests that a known failure keeps CI green, and hides no other failure."""

import shutil

import pytest

from tests.commands import FAST, FORK, RELATIVE_INDICES, ROOT, trainconform
from tests.forks import claiming, edit_fork, edited_example, write_fork
from tests.test_broken_launches import UNKNOWN_MODEL
from trainconform.reports.model import LaunchResult
from trainconform.runner.known import modes_not_judged
from trainconform.runner.settings import settings_in

ADAPTER = 'adapter = "adapter.py:Fork"\n'
SHORT_DATA = "prompts", "if prompts < ranks * self._groups:", "if False:"
SILENTLY = "prompts", "self._ranks * self._groups)", "min(self._prompts, self._ranks * self._groups))"
LATE_STEPS = "schedule", "first = step * pairs_per_step", "first = min(step, 1) * pairs_per_step"


def test_known_failures_keep_ci_green_until_they_pass(tmp_path):
    known = f'{ADAPTER}[known-failures]\n"schedule.covers" = "soon"\n"schedule.offsets" = "soon"\n'
    for name, edits in [("faulty", [RELATIVE_INDICES]), ("mended", [])]:
        (write_fork(tmp_path / name, *edits) / "trainconform.toml").write_text(known)
    done = trainconform("run", *FAST, "--source", "faulty", cwd=tmp_path)
    assert (done.status, done.report["verdict"]) == (0, "partial")
    assert done.ids("known-failure") == {"schedule.covers", "schedule.offsets"}
    assert done.checks["schedule.covers"]["case_file"]

    done = trainconform("run", *FAST, cwd=tmp_path / "mended")
    assert done.status == 1 and "listed as a known failure, but it passes" in done.out


@pytest.mark.parametrize(
    ("modes", "outcome", "shown"),
    [
        (["dynamic", "static"], "known-failure", ""),
        (["dynamic"], "failed", "(mode static)"),
        (["dynamic", "static", "other"], "failed", "does not fail in the mode other"),
    ],
)
def test_a_failure_known_in_one_mode_hides_none_in_another(modes, outcome, shown, tmp_path):
    write_fork(tmp_path, ("packing", "range(case.ranks)], kept)", "range(case.ranks)], 2 * kept)"))
    listed = "".join(f'packing.{mode}.step-size = "soon"\n' for mode in modes)
    (tmp_path / "trainconform.toml").write_text(f"{ADAPTER}[known-failures]\n{listed}")
    done = trainconform("run", "--effort=quick", "-n1", "--select=packing.step-size", cwd=tmp_path)
    assert done.ids(outcome) == {"packing.step-size"} and shown in done.out
    assert ("known because" in done.out) == (modes != ["dynamic"]), "a new failure has no other mode's reason"


def pinned(folder, contract, *edits, settings=ADAPTER):
    (claiming(write_fork(folder, *edits), contract) / "trainconform.toml").write_text(settings)
    done = trainconform("init", "--pin", cwd=folder)
    assert done.status == 0, done
    return folder


def test_a_pinned_law_fails_again_in_a_new_way_and_not_after_a_refactor(tmp_path):
    fork = pinned(tmp_path, "prompts", SHORT_DATA, SILENTLY)
    edit_fork(fork, ("prompts", "import random\n", "import random\n\n# Every line has moved.\n"))
    for options in ([], ["--seed=5", "--effort=quick"]):
        done = trainconform("run", *options, cwd=fork)
        assert (done.status, done.report["verdict"], done.ids("known-failure")) == (0, "partial", {"prompts.guards"})

    done = trainconform("run", cwd=edit_fork(fork, ("prompts", "if batch_size % repeats:", "if False:")))
    assert (done.status, done.ids("failed")) == (1, {"prompts.guards"})
    check = done.checks["prompts.guards"]
    assert "in a way that is not pinned" in check["message"] and "does not divide" in check["message"]
    assert check["known_reason"] is None


@pytest.mark.parametrize(
    ("new", "words"),
    [("0 *", "cases, where"), ("(step if step < 2 else 0) *", "another result")],
    ids=["more", "other"],
)
def test_a_pinned_failure_that_spreads_or_changes_is_new(new, words, tmp_path):
    fork = pinned(tmp_path, "schedule", LATE_STEPS)
    done = trainconform("run", cwd=edit_fork(fork, ("schedule", "min(step, 1) *", new)))
    assert done.status == 1 and words in done.checks["schedule.offsets"]["message"]


def test_a_pin_of_the_first_release_holds_until_the_failure_changes(tmp_path):
    claiming(write_fork(tmp_path, SHORT_DATA, SILENTLY), "prompts")
    shutil.copy(ROOT / "tests/stored/v1/pinned.toml", tmp_path / "trainconform.toml")
    options = "--select=prompts.guards", "-n1", "--seed=5"
    done = trainconform("run", *options, cwd=tmp_path)
    assert (done.status, done.ids("known-failure")) == (0, {"prompts.guards"})
    done = trainconform("run", *options, cwd=edit_fork(tmp_path, ("prompts", "if batch_size % repeats:", "if False:")))
    assert done.status == 1 and "run `trainconform init --pin` again" in done.checks["prompts.guards"]["message"]


def test_pinning_keeps_what_the_user_wrote_and_drops_what_is_mended(tmp_path):
    listed = '[known_failures]\n"schedule.sizes" = "long gone"\n'
    listed += 'schedule.covers = {reason = "ticket 7", findings = ["5d41c0-9e1f-36-07b2"]}\n'
    stage = '\n[stages.mine]  # ours\nselect = ["schedule"]\n'
    fork = pinned(tmp_path, "schedule", RELATIVE_INDICES, settings=f"# Mine.\n{ADAPTER}{listed}{stage}")
    known = settings_in(fork).load().known()
    assert set(known) == {"schedule.covers", "schedule.offsets"} and all(failure.pins for failure in known.values())
    assert known["schedule.covers"].reason == "ticket 7"
    text = (fork / "trainconform.toml").read_text()
    assert text.startswith("# Mine.\n") and stage.strip() in text
    trainconform("init", "--pin", cwd=fork)
    assert (fork / "trainconform.toml").read_text() == text


def test_pinning_into_pyproject_and_a_check_without_an_answer(tmp_path):
    claiming(
        write_fork(tmp_path, RELATIVE_INDICES, ("prompts", "class GroupSampler", "class Other")), "schedule", "prompts"
    )
    (tmp_path / "pyproject.toml").write_text(f"[tool.trainconform]\n{ADAPTER}\n[tool.other]\nkey = 1\n")
    done = trainconform("init", "--pin", cwd=tmp_path)
    assert done.status == 3 and "cannot be pinned" in done.out
    assert trainconform("run", *FORK, *FAST, cwd=tmp_path).ids("known-failure") == {
        "schedule.covers",
        "schedule.offsets",
    }


def test_pinning_keeps_the_entry_of_a_launch_that_cannot_be_judged_today(tmp_path):
    folder = edited_example("toy_launch", tmp_path / "toy")
    (folder / "other.sh").write_text((folder / "train.sh").read_text().replace(*UNKNOWN_MODEL[1:]))
    entries = "".join(f'"launch.{mode}.gradient" = "ticket 7"\n' for mode in ("train", "other", "deleted"))
    (folder / "trainconform.toml").write_text(f'adapter = "adapter.py:Toy"\n[known-failures]\n{entries}')
    done = trainconform("init", "--pin", cwd=folder)
    assert set(settings_in(folder).load().known()) == {"launch.other.gradient"}, done


def test_a_launch_that_was_left_out_does_not_show_that_its_failure_is_gone():
    launches = [LaunchResult(name=outcome, mode=outcome, outcome=outcome) for outcome in ("passed", "not-selected")]
    launches.append(LaunchResult(name="a", mode="in-part", outcome="passed", not_covered=["launch.gradient"]))
    launches.append(LaunchResult(name="prepare.sh", mode="", outcome="not-selected"))
    assert modes_not_judged("launch.gradient", launches) == {"not-selected", "in-part"}
