"""Tests that a fork which has moved a function that the adapter calls gets advice, and is not blamed for a fault."""

import re
import shutil
import sys
import textwrap
from importlib import import_module

import pytest

from tests.broken.launch import RAW_REWARDS
from tests.commands import FORK, checkout, trainconform
from tests.forks import PACKAGE, Fork, claiming, edit_fork, examine, with_outcome, write_fork
from trainconform import CannotRun
from trainconform.adapters import MilesDiffusion
from trainconform.fixtures.hosting.host import Host
from trainconform.fixtures.hosting.installed import install_command
from trainconform.runner.files import read_report
from trainconform.runner.verdict import settle

RENAMED = [
    ("schedule", "def schedule(", "def plan_of("),
    ("loop", "import schedule", "import plan_of"),
    ("loop", "plan = schedule(", "plan = plan_of("),
]
SCHEDULE = {"schedule.covers", "schedule.offsets", "schedule.sizes"}


@pytest.mark.parametrize(
    "edits",
    [
        RENAMED,
        [("schedule", "size: int)", "size: int, order: str)")],
        [("schedule", "(pairs_per_step: int,", "(*, pairs_per_step,")],
    ],
    ids=["renamed", "a new argument", "by keyword only"],
)
def test_a_moved_seam_is_no_violation(edits, tmp_path):
    checks = examine(Fork(write_fork(tmp_path, *edits)), *SCHEDULE)
    assert with_outcome(checks, "error") == SCHEDULE
    assert all("the seam that schedule() calls has moved" in check.message for check in checks.values())


def test_a_module_that_the_fork_has_moved_is_not_to_be_installed(tmp_path):
    (write_fork(tmp_path) / PACKAGE / "prompts.py").rename(tmp_path / PACKAGE / "sampling.py")
    (check,) = examine(Fork(tmp_path), "prompts.repeats").values()
    assert "the seam that sampler() calls has moved" in check.message and "nstall" not in check.message


@pytest.mark.parametrize(("module", "may_stand_in"), [("absent_logger", True), ("httpx.absent", False)])
def test_a_stand_in_is_advised_only_where_it_is_allowed(module, may_stand_in, tmp_path):
    write_fork(tmp_path, ("schedule", "def schedule(", f"import {module}\ndef schedule("))
    (check,) = examine(Fork(tmp_path), "schedule.covers").values()
    assert "Install it" in check.message and ("stand-in" in check.message) == may_stand_in


def test_every_missing_library_is_named_at_once(tmp_path):
    class WithStandIns(Fork):
        stand_ins = ("stood_in", f"{PACKAGE}.kernels")

    imports = f"import absent_first\nimport absent_next.part, json, stood_in\nfrom {PACKAGE} import kernels, deep\n"
    write_fork(tmp_path, ("schedule", "def schedule(", f"{imports}def schedule("))
    (tmp_path / PACKAGE / "deep").mkdir()
    for name, text in {
        "kernels": "import absent_behind_a_stand_in",
        "unused": "import absent_and_unused",
        "deep/__init__": "from .inner import thing\nfrom . import unparsable",
        "deep/inner": "from absent_deep import thing\nfrom .. import deep, guarded",
        "deep/unparsable": "def (",
        "guarded": "try:\n import absent_optional\nexcept ImportError:\n pass\ndef f():\n import absent_lazy",
    }.items():
        (tmp_path / PACKAGE / f"{name}.py").write_text(text)
    (check,) = examine(WithStandIns(tmp_path), "schedule.covers").values()
    assert "No module named 'absent_first'" in check.message
    assert check.message.endswith("Also missing: absent_deep, absent_next")


def test_a_trainer_whose_package_fails_to_import_is_not_itself_called_missing(tmp_path):
    class AsksTheTrainer(Fork):
        def policies_for(self, contract):
            return self._module("deep").POLICIES

    (write_fork(tmp_path) / PACKAGE / "__init__.py").write_text(f"import absent_first\nimport {PACKAGE}.deep")
    (tmp_path / PACKAGE / "deep.py").write_text("import absent_deep")
    (check,) = examine(AsksTheTrainer(tmp_path), "schedule.covers").values()
    assert check.message.endswith("Also missing: absent_deep")


@pytest.mark.parametrize("others", [[], ["absent_other"]])
def test_every_error_asks_for_the_extra_that_holds_a_missing_library(others, tmp_path, monkeypatch):
    class OfAnExtra(Fork):
        def launcher(self):
            launcher = super().launcher()
            launcher.extra, launcher.libraries = "flow-grpo", ["ml_collections"]
            return launcher

    monkeypatch.setitem(sys.modules, "ml_collections", None)
    imports = ", ".join(["ml_collections", "peft", *others])
    write_fork(tmp_path, ("schedule", "def schedule(", f"import {imports}\ndef schedule("))
    seam, launch = examine(OfAnExtra(tmp_path), "schedule.covers", "launch.runs").values()
    assert seam.message.endswith(f"Install it with `{install_command(*others, extra='flow-grpo')}`")
    assert launch.message.endswith(f"Install it with `{install_command(extra='flow-grpo')}`")


def test_what_a_loaded_definition_does_not_need_is_not_missing(tmp_path):
    class Loads(Fork):
        def schedule(self, *sizes):
            return self.load("script.py", "plan")(*sizes)

    imports = "import absent_first\nimport absent_logger\nimport absent_next\n"
    (write_fork(tmp_path) / "script.py").write_text(f"{imports}def plan(*sizes):\n    absent_first, absent_next")
    (check,) = examine(Loads(tmp_path), "schedule.covers").values()
    assert check.message.endswith("Also missing: absent_next")


def test_without_a_launch_it_is_an_error_that_the_subclass_shown_mends(tmp_path):
    fork = claiming(write_fork(tmp_path, *RENAMED), "schedule")
    done = trainconform("run", *FORK, "--effort=quick", cwd=fork)
    assert (done.status, done.ids("error")) == (3, SCHEDULE)
    shown = textwrap.dedent(re.search(r"(?m)(^      .*\n)+", done.out)[0])
    call = f"return __import__('{PACKAGE}.schedule').schedule.plan_of(pairs_per_step, steps, micro_batch_size)"
    claims = f"    packages, contracts = ['{PACKAGE}'], ['schedule']\n"
    (fork / "conformance_adapter.py").write_text(shown.replace("...", call) + claims)
    assert trainconform("run", "--adapter=conformance_adapter.py:Fork", "--effort=quick", cwd=fork).status == 0


def test_a_launch_that_holds_makes_it_not_covered_even_in_a_stage_without_launches(tmp_path):
    fork = claiming(write_fork(tmp_path, *RENAMED), "schedule", "launch")
    done = trainconform("run", *FORK, "--effort=quick", "--stage=stage-a-cpu", cwd=fork)
    assert (done.status, done.report["verdict"], done.ids("not-covered")) == (0, "partial", SCHEDULE)
    assert "NOT-COVERED schedule" in done.out and "class Fork(Reference):" in str(done.report["moved"])
    assert trainconform("report", done.folder, cwd=fork).report["verdict"] == "partial"
    in_part = read_report(done.folder)
    in_part.launches[0].part = "from the rewards to the optimizer"
    settle(in_part)
    assert in_part.verdict == "error", "a launch of which a part ran may never have come to that seam"

    known = '[known-failures]\n"launch.gradient" = "soon"'
    (edit_fork(fork, RAW_REWARDS) / "trainconform.toml").write_text(known)
    done = trainconform("run", *FORK, "--effort=quick", cwd=fork)
    assert (done.status, done.ids("error")) == (3, SCHEDULE), "a wrong gradient excuses nothing, even if it is known"


def test_miles_is_followed_to_its_converter_function_and_its_refusal_of_absent_sigmas(tmp_path):
    """An edit of a checkout that has the names and arguments which upstream has at 455b83443."""
    miles = shutil.copytree(checkout("miles_diffusion-b5944f5") / "miles", tmp_path / "miles")
    text = (file := miles / "utils/train_data_utils.py").read_text().replace("RolloutTrainDataConverter", "Old")
    text = re.sub(r"sigmas = torch.cat.*", "raise ValueError('no sigmas')", text)
    file.write_text(text.replace("    num_train_timesteps: int,\n", ""))
    (miles / "ray/data_conversion_hub").mkdir()
    (miles / "ray/data_conversion_hub/flow_grpo.py").write_text(
        "from miles.utils.train_data_utils import Old\n"
        "def expand_samples_to_train_pairs(args, samples, rewards, raw_rewards):\n"
        "    assert all(sample.dit_trajectory.sigmas is not None for sample in samples), 'no sigmas'\n"
        "    return Old().convert_samples(samples, rewards, raw_rewards)\n"
    )
    checks = examine(MilesDiffusion(tmp_path), "flatten", "sigmas", "split", "sde")
    assert not with_outcome(checks, "failed", "error")
    assert {"sigmas.fallback", "flatten.scheduler"} <= with_outcome(checks, "passed")


def test_a_syntax_error_is_named_with_its_line(tmp_path):
    (check,) = examine(Fork(write_fork(tmp_path, ("schedule", "def schedule(", "def ("))), "schedule.covers").values()
    assert check.outcome == "error" and f"does not compile: SyntaxError at {PACKAGE}/schedule.py:" in check.message


def test_a_class_that_the_trainer_lacks_is_named(tmp_path):
    host = Host(Fork(write_fork(tmp_path)))
    with host.active():
        with pytest.raises(AttributeError) as error:
            import_module(f"{PACKAGE}.prompts").RewardModel()
        with pytest.raises(CannotRun, match=f"the trainer's module {PACKAGE}.prompts has no RewardModel"):
            host.classify(error.value)
