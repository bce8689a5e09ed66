"""Tests `--against` from the command line: the comparison with another commit, and the merge gate that it makes."""

import os
import subprocess

import pytest

from tests.commands import FAST, FORK, RELATIVE_INDICES, assert_usage_error, committed, git, trainconform
from tests.forks import claiming, edit_fork, edited_example, write_fork
from trainconform.runner.against import tree
from trainconform.runner.against.commit import OtherCommit
from trainconform.runner.commit_copy import CommitCopy
from trainconform.runner.git import answer
from trainconform.runner.since.history import base_of
from trainconform.runner.target import Target

TOY = "run", "--adapter=adapter.py:Toy", "--against=main", "-n=1"
UNCHANGED = "launch.unchanged"
DIVISOR = "(args.prompts * args.samples * args.steps)"


@pytest.fixture
def toy(tmp_path):
    # A path from the working folder differs between any two runs, and is no change.
    dataset = "train.py", '"--log-dir")', '"--log-dir"); parser.add_argument("--dataset", default=str(Path.cwd()))'
    folder = edited_example("toy_launch", tmp_path / "toy", dataset)
    (folder / ".gitignore").write_text("conformance-report\n")
    return git(committed(folder), "checkout -qb change")


def edit(file, old, new):
    text = file.read_text(encoding="utf-8")
    assert old in text
    file.write_text(text.replace(old, new), encoding="utf-8")


def commit(folder, message):
    git(folder, "add .")
    identity = "-c", "user.name=test", "-c", "user.email=test@example.org"
    subprocess.run(["git", *identity, "commit", "-q", "--allow-empty", "-m", message], cwd=folder, check=True)


def state_of(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and "conformance-report" not in file.parts)
    return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in files}


def test_a_refactoring_passes_with_all_that_since_tells_and_leaves_the_repository_as_it_was(toy):
    edit(toy / "train.py", "for group in groups:", "for group in reversed(groups):")
    # With a stale time in the index, `git diff` would write that anew.
    os.utime(toy / "serving.py", (1, 1))
    before = state_of(toy)
    done = trainconform(*TOY, cwd=toy)
    assert (done.status, done.report["verdict"], done.checks[UNCHANGED]["outcome"]) == (0, "conformant", "passed"), done
    assert "Since main: 1 changed line ran" in done.out and done.report["since"]["untraced"] == []
    assert state_of(toy) == before


def test_a_change_is_told_in_words_with_its_line_and_can_be_replayed(toy):
    edit(toy / "train.py", DIVISOR, f"(2 * {DIVISOR})")
    done = trainconform(*TOY, f"--select={UNCHANGED}", cwd=toy)
    assert done.status == 1 and f"FAILED {UNCHANGED}: every weight is halved, in step 0" in done.out, done
    assert done.checks[UNCHANGED]["failure"]["changed"] == ["train.py:47"] and "Changes-training: WHY" in done.out
    replayed = trainconform("replay", done.folder / f"cases/{UNCHANGED}.json", cwd=toy)
    assert replayed.status == 1 and "every weight is halved" in replayed.out, replayed


def test_a_trailer_accepts_the_change_and_no_other_failure(toy):
    edit(toy / "train.py", DIVISOR, f"(2 * {DIVISOR})")
    commit(toy, "Halve the loss\n\nChanges-training: <b>we</b> tuned it")
    done = trainconform(*TOY, cwd=toy)
    assert (done.status, done.ids("failed"), done.checks[UNCHANGED]["excuse"]) == (1, {"launch.gradient"}, "accepted")
    assert f"ACCEPTED {UNCHANGED}" in done.out and "Changes-training: <b>we</b> tuned it" in done.out
    assert done.checks["launch.gradient"]["failure"]["changed"] == ["train.py:47"]
    assert "Changes-training: &lt;b&gt;we" in (done.folder / "report.html").read_text(encoding="utf-8")


def test_a_job_that_is_missing_or_broken_at_the_other_commit_is_no_pass(toy):
    edit(toy / "train.sh", "--steps 2", "--steps 2 --warm 1")
    git(toy, "commit -qam broken", "branch -f main")
    edit(toy / "train.py", "args = parser", 'parser.add_argument("--warm")\nargs = parser')
    (toy / "new.sh").write_text((toy / "train.sh").read_text())
    done = trainconform(*TOY, f"--select={UNCHANGED}", cwd=toy)
    new, broken = (launch["reason"] for launch in done.report["launches"])
    assert done.status == 3 and "there is no file new.sh" in new, done
    assert "at the other commit the job does not start" in broken and "--warm" in broken
    commit(toy, "Add a launch\n\nChanges-training: it is new")
    done = trainconform(*TOY, f"--select={UNCHANGED}", cwd=toy)
    assert (done.status, done.report["verdict"], done.checks[UNCHANGED]["excuse"]) == (0, "partial", "accepted"), done


def test_a_job_that_does_not_repeat_itself_is_an_error_even_with_a_trailer(toy):
    edit(toy / "train.py", DIVISOR, f"({DIVISOR} + __import__('random').SystemRandom().random())")
    commit(toy, "Add noise\n\nChanges-training: noise")
    done = trainconform(*TOY, f"--select={UNCHANGED}", cwd=toy)
    assert done.status == 3 and "the job does not repeat itself" in done.checks[UNCHANGED]["message"], done


def test_a_package_that_is_imported_from_the_working_tree_is_that_of_each_commit(toy):
    (toy / "lib/losses").mkdir(parents=True)
    (toy / "lib/losses/__init__.py").write_text("from gone import ONE\nSCALE = ONE\n")
    (toy / "lib/gone.py").write_text("ONE = 1\n")
    edit(toy / "train.py", "(loss / ", "(__import__('losses').SCALE * loss / ")
    git(toy, "add .", "commit -qm library", "branch -f main", "mv lib/gone.py lib/came.py")
    (toy / "lib/losses/__init__.py").write_text("from came import ONE\nSCALE = -ONE\n")
    path = os.pathsep.join(filter(None, [str(toy / "lib"), os.environ.get("PYTHONPATH")]))
    done = trainconform(*TOY, f"--select={UNCHANGED}", cwd=toy, env={"PYTHONPATH": path})
    assert done.status == 1 and "every weight is negated" in done.out and "lib/losses/__init__.py" in done.out, done


def test_a_launch_that_is_edited_in_the_settings_is_held_against_what_stood_there(toy):
    (toy / "trainconform.toml").write_text('launches = ["train.sh --noise 0.5"]')
    git(toy, "add .", "commit -qm settings", "branch -f main")
    edit(toy / "trainconform.toml", "0.5", "0.6")
    done = trainconform(*TOY, f"--select={UNCHANGED}", cwd=toy)
    assert done.status == 1 and "the job asks for another --noise" in done.out, done


@pytest.mark.parametrize(
    ("was", "now", "differs"),
    [
        ("trl", "trl[vllm]==1.2.0", True),
        ('trl = "0.29.0"', 'trl = "1.20.0"', True),
        ('name = "trl"\nversion = "1"', 'name = "trl"\nversion = "2"', True),
        ('dependencies = ["trl>=1", "ctrl==1"]', 'dependencies = ["trl>=1", "ctrl==2"]', False),
    ],
)
def test_another_release_of_an_installed_trainer_is_noticed(was, now, differs, tmp_path):
    (tmp_path / "pyproject.toml").write_text(was)
    other = OtherCommit(base_of(committed(tmp_path), "main"), CommitCopy(tmp_path, tmp_path), tmp_path, None)
    (tmp_path / "pyproject.toml").write_text(now)
    assert bool(other.other_release(Target(adapter="job", source=tmp_path, base=tmp_path))) == differs


def test_bad_references_are_wrong_usage(toy, tmp_path):
    assert_usage_error(trainconform(*TOY, "--against=mian", cwd=toy), "--against: 'mian' is no commit")
    assert_usage_error(trainconform(*TOY, "--since=main", cwd=toy), "not allowed with")
    assert_usage_error(trainconform(*TOY[:2], f"--select={UNCHANGED}", cwd=toy), "--against REF")
    commit(toy, "Later")
    git(tmp_path, f"clone -q --depth 1 file://{toy} shallow")
    assert_usage_error(trainconform(*TOY, cwd=tmp_path / "shallow"), "--against: this clone is shallow")


def test_a_failure_is_inherited_only_if_it_is_just_the_same(tmp_path):
    fork = committed(claiming(write_fork(tmp_path / "fork", RELATIVE_INDICES), "schedule"))
    run = "run", *FORK, *FAST, "--against=main"
    done = trainconform(*run, "--seed=7", "--strict", cwd=fork)
    inherited = done.ids("known-failure")
    assert (done.status, done.report["verdict"]) == (0, "partial") and "INHERITED schedule." in done.out, done
    assert inherited and {done.checks[law]["excuse"] for law in inherited} == {"inherited"}
    assert " failed" not in done.out
    done = trainconform(*run, cwd=edit_fork(fork, ("schedule", "first = 0", "first = step // 2 * pairs_per_step")))
    assert done.status == 1 and inherited <= done.ids("failed") and "main fails this law too, but" in done.out, done


def test_a_declaration_that_the_code_does_not_follow_is_not_inherited(tmp_path):
    fork = claiming(write_fork(tmp_path / "fork"), "split")
    (fork / "trainconform.toml").write_text('adapter = "adapter.py:Fork"\n')
    with (committed(fork) / "trainconform.toml").open("a") as settings:
        settings.write('policies."split.layout" = "strided"\n')
    done = trainconform("run", "--effort=quick", "-n=1", "--against=main", cwd=fork)
    assert done.status == 1 and not done.ids("known-failure"), done


def test_a_clone_that_lacks_a_deleted_file_still_tells_its_changes(tmp_path):
    (tmp_path / "large").write_text("rows\n" * 100)
    base = base_of(committed(tmp_path), "main")
    (tmp_path / "new").write_text("other rows\n" * 50)
    git(tmp_path, "rm -q large", "add new")
    blob = answer(tmp_path, "rev-parse", "main:large")
    (tmp_path / ".git/objects" / blob[:2] / blob[2:]).unlink()
    assert dict(base.changes()) == {"large": "large", "new": None}


def test_the_copy_of_a_commit_has_its_files_and_todays_ignored_ones(tmp_path):
    top, copy = tmp_path / "top", tmp_path / "copy"
    (top / "data").mkdir(parents=True)
    (top / "part").mkdir()
    files = {".gitignore": "data", ".gitattributes": "a.py export-ignore", "a.py": "old", "gone é.py": "old"}
    for name, text in (files | {"data/rows": "rows", "large": "x" * 2**21, "part/b.py": "old"}).items():
        (top / name).write_text(text, encoding="utf-8")
    (tmp_path / "outside").write_text("outside")
    (top / "near").symlink_to("../outside")
    (top / "absolute.py").symlink_to(top / "a.py")
    committed(top / "part")
    committed(top)
    for name in ("a.py", "new.py", "part/b.py"):
        (top / name).write_text("new")
    (top / "gone é.py").unlink()
    git(top, "update-index --assume-unchanged a.py")
    tree.lay_out(top, "HEAD", copy)
    assert {(copy / name).read_text() for name in ("a.py", "gone é.py", "absolute.py", "part/b.py")} == {"old"}
    assert [(copy / name).read_text() for name in ("near", "data/rows")] == ["outside", "rows"]
    assert (copy / "large").is_symlink() and not (copy / "new.py").exists()
    (tmp_path / "alias").symlink_to(top)
    assert CommitCopy(top, copy).text(f"--in={tmp_path}/alias/a.py") == f"--in={copy}/a.py"
    assert (
        CommitCopy(top, copy).text(f"{top}/a.py --data={top}2 --in={top}") == f"{copy}/a.py --data={top}2 --in={copy}"
    )
