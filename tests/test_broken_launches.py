"""A job that is broken never exits 0, whether it was named or only found."""

import pytest

from tests.commands import checkout_to_launch, committed, trainconform
from tests.forks import example_fixture
from tests.test_launches import STEP, SYNC, TOY, files_in, launched

PARSER = "parser = argparse.ArgumentParser()\n"
PARSED = "args = parser.parse_args()\n"
REWARDS = '        rewards = torch.tensor([sample["reward"] for sample in group])\n'
UNKNOWN_MODEL = "train.sh", "stabilityai/stable-diffusion-3.5-medium", "acme/painter"


toy = example_fixture("toy_launch")


def after(line, statement):
    return "train.py", line, f"{line}{statement}\n"


def line_with(words, file):
    return next(number for number, line in enumerate(file.read_text().splitlines(), 1) if words in line)


BROKEN = {
    "a syntax error": (after(PARSER, "def oops(:"), "train.py", "oops", "SyntaxError"),
    "one in a module": (("serving.py", "class Client:", "class Client("), "serving.py", "Client(", "SyntaxError"),
    "a bad import": (after(PARSER, "from serving import Oops"), "train.py", "Oops", "ImportError"),
    "a module that raises": (("serving.py", "class Client:", "oops\nclass Client:"), "serving.py", "oops", "NameError"),
    "a misspelt flag": (("train.sh", "--lr", "--rate"), "train.py", "parse_args", "unrecognized arguments: --rate"),
    "a misspelt method": (("train.py", "ratio.clamp", "ratio.clmap"), "train.py", "clmap", "AttributeError"),
    "a missing key": (("train.py", '["reward"]', '["rewrad"]'), "train.py", "rewrad", "KeyError"),
    "CUDA in its words": (after(PARSED, "raise RuntimeError('CUDA oops')"), "train.py", "oops", "CUDA oops"),
    "an exit before parsing": (after(PARSER, "raise SystemExit('oops')"), "train.py", "oops", "an exit"),
    "a misspelt entry point": (("train.sh", "python train.py", "python trian.py"), "train.sh", "trian", "trian.py"),
    "a real size that it refuses": (after(PARSED, "assert args.prompts < 9, 'oops'"), "train.py", "oops", "oops"),
    "a crash on a long prompt": (
        ("train.py", "    v = model(", "    assert len(sample['text']) < 99, 'oops'\n    v = model("),
        *("train.py", "oops", "oops"),
    ),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_job_that_is_only_found_fails_at_the_line_that_breaks_it(name, toy):
    edit, file, words_on_the_line, words = BROKEN[name]
    folder = toy(edit)
    (launch,), findings = launched(folder)
    assert (launch.outcome, list(findings)) == ("failed", ["launch.runs"]), launch.reason
    witness = findings["launch.runs"]
    assert str(witness.where) == f"{file}:{line_with(words_on_the_line, folder / file)}"
    assert words in witness.got and not witness.only_warns


NO_ANSWER = {
    "a missing library": (after(PARSER, "import no_such_library"), "-m pip install no"),
    "one that the launcher names": (
        ("adapter.py", "    inert =", '    libraries = ["no_such"]\n    inert ='),
        "install",
    ),
    "a crash before parsing": (after(PARSER, "__import__('ctypes').string_at(0)"), "crashed at train.py:"),
    "a need for a file": (after(PARSED, "raise FileNotFoundError('/data/reward.pt')"), "needs a file"),
    "a need for a variable": (after(PARSED, "__import__('os').environ['RUN_ID']"), "a variable that is not set"),
    "a need for a GPU": (after(PARSED, "assert torch.cuda.is_available()"), "needs a GPU"),
    "a misspelt part of a stand-in": (("train.py", ").transformer", ").tranformer"), "tranformer"),
    "a program": (("train.py", SYNC, "    __import__('os').system('true')\n"), "starts a program of its own"),
    "a write": (("train.py", SYNC, "    Path(__file__).write_text('')\n"), "train.py; give that option"),
    "shrunk sizes that it refuses": (after(PARSED, "assert args.prompts > 9"), "refuses the shrunk ones"),
    "no command": (("train.sh", "python train.py", "echo train.py"), "no command starts the trainer's entry point"),
    "an unresolved value": (("train.sh", "--lr 1e-5", '--lr "$(cat lr.txt)"'), "--launch 'train.sh --lr VALUE'"),
}


@pytest.mark.parametrize("name", NO_ANSWER)
def test_a_job_that_is_only_found_and_gives_no_answer_is_an_error(name, toy):
    edit, words = NO_ANSWER[name]
    folder = toy(edit)
    before = files_in(folder)
    (launch,), findings = launched(folder)
    assert (launch.outcome, findings) == ("error", {}) and words in launch.reason, launch.reason
    assert files_in(folder) == before


def test_a_job_that_hangs_before_parsing_is_an_error(toy):
    done = trainconform("run", *TOY, "--timeout", "1", cwd=toy(after(PARSER, "__import__('time').sleep(999)")))
    assert done.status == 3 and "hung at train.py:" in done.out, done


def test_a_broken_job_blocks_whichever_launch_law_is_selected(toy):
    folder = toy(after(PARSER, "def oops(:"))
    done = trainconform("run", *TOY, cwd=folder)
    assert (done.status, done.ids("failed"), done.ids("error")) == (1, {"launch.runs"}, set()), done
    assert trainconform("run", *TOY, "--select", "launch.gradient", cwd=folder).status == 3


def test_what_is_not_supported_is_green_unless_it_is_named_or_the_run_is_strict(toy):
    folder = toy(UNKNOWN_MODEL)
    done = trainconform("run", *TOY, cwd=folder)
    assert (done.status, done.report["verdict"]) == (0, "partial") and "train.sh is not covered" in done.out
    assert {"launch.runs", "launch.gradient"} <= done.ids("not-covered")
    done = trainconform("run", *TOY, "--strict", cwd=folder)
    assert done.status == 1 and "fails --strict    train.sh" in done.out
    assert 'failures="1"' in (done.folder / "junit.xml").read_text(encoding="utf-8")
    assert launched(folder, "train.sh")[0][0].outcome == "error"


def test_a_script_that_cannot_be_read_is_not_covered_beside_a_launch_that_is_judged(toy):
    folder = toy()
    (folder / "unread.sh").write_text((folder / "train.sh").read_text().replace("1e-5", '"$(cat lr.txt)"'))
    (folder / "prepare.py").write_text("")
    (folder / "prepare.sh").write_text("python prepare.py\n")
    (folder / "helper.sh").write_text("export DATA=/data\n")
    outcomes = {launch.name: launch.outcome for launch in launched(folder)[0]}
    assert outcomes == {"train.sh": "passed", "unread.sh": "not-covered", "prepare.sh": "not-selected"}


def test_a_launch_that_is_not_supported_changes_the_outcome_of_no_law_that_another_launch_decides(toy):
    folder = toy()
    alone = trainconform("run", *TOY, cwd=folder)
    outcomes = {law: check["outcome"] for law, check in alone.checks.items()}
    (folder / "other.sh").write_text((folder / "train.sh").read_text().replace(*UNKNOWN_MODEL[1:]))
    beside = trainconform("run", *TOY, "--strict", cwd=folder)
    assert {law: check["outcome"] for law, check in beside.checks.items()} == outcomes
    assert outcomes["launch.rewards"] == "not-applicable"
    assert beside.status == 1 and "fails --strict    other.sh" in beside.out


def test_a_script_that_was_added_since_the_settings_were_written_is_mentioned(toy):
    folder = toy()
    (folder / "trainconform.toml").write_text('launches = ["train.sh"]')
    (folder / "new.sh").write_text((folder / "train.sh").read_text())
    done = trainconform("run", *TOY, "--select", "launch.runs", cwd=folder)
    assert done.status == 0 and "other scripts     new.sh" in done.out, done
    assert "new.sh" in (done.folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "loads", ["export $(cat .env)", "export STEPS=2; source /cluster/env.sh", "export STEPS=$(cat n)"]
)
def test_a_variable_that_could_not_be_read_does_not_pass_for_unset(loads, toy):
    reads = after(PARSED, "import os; args.steps = int(os.getenv('STEPS', args.steps))")
    (launch,), _ = launched(toy(("train.sh", "python train.py", f"{loads}\nSAMPLES=2\npython train.py"), reads))
    assert launch.outcome == "error" and "reads $STEPS, which reading cannot resolve" in launch.reason


def test_the_job_gets_what_its_script_exports(toy):
    exports = "export TOKEN_AGG=sequence-mean REWARD_PATH=a.b PYTHONPATH=$PYTHONPATH:lib LATE=$(date)\npython train.py"
    check = "import os, helper; assert (os.environ['TOKEN_AGG'], os.environ['REWARD_PATH']) == ('sequence-mean', 'a.b')"
    folder = toy(("train.sh", "python train.py", exports), after(PARSED, check))
    (folder / "lib").mkdir()
    (folder / "lib/helper.py").write_text("")
    (launch,), _ = launched(folder)
    assert (launch.outcome, list(launch.unjudged)) == ("passed", ["$LATE"]), launch.reason


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("if rewards.isnan().any(): raise RuntimeError('a reward is NaN')", {}),
        ("int(rewards.sum())", {"launch.runs": True}),
        # Only the run in the launch's own dtype has two rollouts.
        ("assert args.iterations != 2 or not iteration", {"launch.runs": False}),
    ],
    ids=["a refusal of it", "a crash on it", "a refusal of something else"],
)
def test_a_nan_reward_excuses_only_a_refusal_that_it_causes(statement, expected, toy):
    _, findings = launched(toy(after(REWARDS, f"        {statement}")))
    assert {law: witness.only_warns for law, witness in findings.items()} == expected


def test_lines_of_a_job_whose_gradient_is_not_judged_ran_under_no_law(toy):
    folder = committed(toy(("adapter.py", '"optimizer": "adamw"', '"algorithm": "nft"')))
    (folder / "train.py").write_text((folder / "train.py").read_text().replace(STEP, "    optimizer.step(None)\n"))
    done = trainconform("run", *TOY, "--source", ".", "--since", "main", "--strict", cwd=folder)
    (changed,) = done.report["since"]["files"]
    assert done.status == 1 and [line["ran"] for line in changed["hunks"][0] if line["sign"] == "+"] == [False], done


def test_flow_grpos_entry_point_can_be_the_launch(tmp_path):
    launch = "scripts/train_sd3.py --config config/grpo.py:general_ocr_sd3_1gpu"
    options = "--source", checkout_to_launch("flow_grpo-a482878"), "--select", "launch", "--launch", launch
    done = trainconform("run", *options, cwd=tmp_path)
    assert done.status == 0 and "launch.gradient" in done.ids("passed"), done


def test_a_job_that_does_not_start_can_be_pinned_and_the_pin_covers_only_that_fault(toy):
    folder = toy(("train.sh", "--lr", "--rate"))
    (folder / "trainconform.toml").write_text('adapter = "adapter.py:Toy"\nsource = "."\n')
    assert trainconform("init", "--pin", cwd=folder).status == 0
    assert trainconform("run", cwd=folder).ids("known-failure") == {"launch.runs"}
    (folder / "train.py").write_text("def oops(:\n")
    assert trainconform("run", cwd=folder).status == 1


@pytest.mark.parametrize("workers", [1, 2])
def test_a_crash_is_one_failure_and_no_error_with_any_number_of_workers(workers, toy):
    folder = toy(after(REWARDS, "        assert iteration < 2"))
    done = trainconform("run", *TOY, "-n", workers, cwd=folder)
    assert (done.ids("failed"), done.ids("error")) == ({"launch.runs"}, set()), done
    assert "launch.layout" in done.ids("not-covered")


def test_a_job_may_script_and_pickle_the_functions_of_torch_that_are_tapped(toy):
    helper = "@torch.jit.script\ndef mean(x):\n    return torch.mean(x)\n__import__('pickle').dumps(torch.mean)"
    (launch,), _ = launched(toy(after(PARSED, helper)))
    assert launch.outcome == "passed", launch.reason
