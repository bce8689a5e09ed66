"""Measures how well `--against` separates refactorings from real changes, by running it on real trainers.

Usage: `python -m benchmarks.audit.against refactorings|changes|seeds|trl|flow-factory [FIRST END]`. The first two apply
the edits in edits.toml, `seeds` compares a commit with itself, and the last two replay a trainer's history.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace

import tomlkit

from tests.commands import ROOT, trainconform

EDITS = tomlkit.parse(Path(__file__).with_name("edits.toml").read_text(encoding="utf-8")).unwrap()
JOBS = {name: SimpleNamespace(**job) for name, job in EDITS["job"].items()}
SEEDS, COMMITS = 20, 30
TRAINING_CODE = {
    "trl": ["trl/trainer/grpo_trainer.py", "trl/trainer/grpo_config.py"],
    "flow-factory": [f"src/flow_factory/{part}" for part in ("trainers", "advantage", "scheduler", "models/abc.py")],
}


def _git(folder, *arguments):
    return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, encoding="utf-8").stdout.strip()


def _checkout_of(job):
    return Path(os.environ["TRAINCONFORM_CHECKOUTS"], job.checkout)


@contextlib.contextmanager
def clone_of(job, commit="HEAD"):
    """Yields a temporary clone of the job's trainer. TRL's also gets the example script, hidden from git."""
    with tempfile.TemporaryDirectory() as scratch:
        clone = Path(scratch, "clone")
        commit = _git(_checkout_of(job), "rev-parse", commit)
        _git(scratch, "clone", "--shared", "--no-checkout", _checkout_of(job), clone)
        for step in (["update-ref", "--no-deref", "HEAD", commit], ["read-tree", commit], ["checkout-index", "-a"]):
            _git(clone, *step)
        if job is JOBS["trl"]:
            shutil.copytree(ROOT / "examples/trl_script", clone, dirs_exist_ok=True)
            (clone / ".git/info").mkdir(exist_ok=True)
            (clone / ".git/info/exclude").write_text("/train.py\n/sums.jsonl\n")
        yield clone


def _compare(name, clone, launch, ref, *more):
    options = "--source", clone, "--launch", launch, "--against", ref, "--select", "launch.unchanged", "--timeout=400"
    # Without a cache or the hub, the built-in checkpoint serves, whose small vocabulary makes a run much shorter.
    offline = {"HF_HOME": str(clone.parent / "cache"), "HF_HUB_OFFLINE": "1"}
    check = trainconform("run", *options, *more, cwd=clone.parent, env=offline).checks["launch.unchanged"]
    values = [check["failure"][key] for key in ("expected", "got")] if check["failure"] else []
    print(name, check["outcome"], check["message"], *values, sep=" | ", flush=True)
    return check["outcome"]


def _compare_edit(edit):
    job = JOBS[edit["job"]]
    with clone_of(job) as clone:
        text = (clone / job.file).read_text(encoding="utf-8")
        assert edit["old"] in text, edit
        (clone / job.file).write_text(text.replace(edit["old"], edit["new"], 1), encoding="utf-8")
        return _compare(f"{edit['job']}: {edit['name']}", clone, f"{job.launch} {edit.get('args', '')}", "HEAD")


def _compare_with_itself(seed, job):
    with clone_of(job) as clone:
        return _compare(f"{job.checkout}: seed {seed}", clone, job.launch, "HEAD", "--seed", seed)


def _compare_with_parent(job, commit):
    with clone_of(job, commit) as clone:
        # Flow-Factory's example was `flux1.yaml` before it got a folder of its own.
        launch = job.launch if (clone / job.launch).exists() else job.launch.replace("/default", "")
        # The example has no KL term, whose code some commits change.
        if job is JOBS["grpo"]:
            launch += " --train.kl_beta 0.04"
        return _compare(_git(clone, "log", "-1", "--format=%h %s"), clone, launch, "HEAD~1")


def _outcomes(kind, part):
    if kind in ("refactorings", "changes"):
        return map(_compare_edit, EDITS[kind][part])
    if kind == "seeds":
        runs = list(enumerate(islice(cycle(JOBS.values()), SEEDS), 1))
        return (_compare_with_itself(seed, job) for seed, job in runs[part])
    job = JOBS["trl" if kind == "trl" else "grpo"]
    history = _git(_checkout_of(job), "log", "--first-parent", f"-{COMMITS}", "--format=%H", "--", *TRAINING_CODE[kind])
    return (_compare_with_parent(job, commit) for commit in history.split()[part])


def main(kind, first=0, end=None):
    outcomes = list(_outcomes(kind, slice(int(first), end and int(end))))
    print(", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in sorted(set(outcomes))))
    if kind in TRAINING_CODE:
        # A history has real changes, so no outcome is wrong in itself, and a person must read the alarms.
        return 0
    expected = "failed" if kind == "changes" else "passed"
    return 0 if set(outcomes) == {expected} else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
