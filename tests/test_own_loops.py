"""Tests a hand-written GRPO loop, of which the suite knows only a few lines of settings."""

import shutil

import pytest

from tests.commands import ROOT, trainconform
from tests.test_language_model_adapters import installed
from trainconform.conformance import all_laws
from trainconform.contract.trace import storage
from trainconform.fixtures.adapters.job import Job
from trainconform.fixtures.probes.launch.sweeping import LAUNCHES
from trainconform.fixtures.sweeps.examination import Examination
from trainconform.fixtures.sweeps.probe import Options
from trainconform.runner.settings import settings_in

EXAMPLE = ROOT / "examples/grpo_loop"
MISTAKES = {
    "end": ("ends.cumsum(1) - ends == 0", "ends.cumsum(1) == 0", "launch.same-tokens"),
    "padding": ("ids, attention_mask=attended, ", "ids, ", "launch.on-policy"),
    "cold": ("(logits / args.temperature)", "logits", "launch.on-policy"),
    "right": ('padding_side="left"', 'padding_side="right"', "launch.weight-sync"),
    "prompt": ("add_generation_prompt=True", "add_generation_prompt=False", "launch.prompt"),
    "answers": ("zip(texts, batch,", "zip(texts, batch[::-1],", "launch.rewards"),
    "tiled": (
        'reward(text, row["answer"]) for text, row in zip(texts, batch,',
        'reward(text, row["answer"] + ".") for text, row in zip(texts, batch[::4] * 4,',
        "launch.rewards",
    ),
    "later": (
        "ratio = (new - old).exp()",
        "ratio, advantages = (new - old).exp(), advantages.roll(_)",
        "launch.rewards",
    ),
    "shared": ("copy.deepcopy(model)", "model", "launch.reference"),
    "stale": ("        optimizer.zero_grad()\n", "", "launch.update"),
    "unreduced": ("log_probs(policy,", "log_probs(model,", "launch.update"),
    "seed": ("rollout * ranks + rank)\n    start", "0)\n    start", "launch.groups"),
    "moments": ("    optimizer.load_state_dict(moments)\n", "", "launch.resume"),
    "sign": ("args.beta * kl - gain", "-args.beta * kl - gain", "launch.gradient"),
}


@pytest.fixture
def project(tmp_path):
    installed("trl")
    from tests.small_files import text_files

    folder = shutil.copytree(EXAMPLE, tmp_path / "project")
    text_files(folder / "model")
    return folder


def run(project, *options):
    done = trainconform("run", "--source", project, "--timeout=400", *options, cwd=project.parent)
    return done, done.report["launches"]


def test_the_example_is_short_and_conformant(project):
    assert len((EXAMPLE / "train.py").read_text(encoding="utf-8").splitlines()) < 100
    done, (launch,) = run(project)
    assert (done.status, done.report["verdict"], launch["unjudged"]) == (0, "conformant", {}), done
    assert launch["objective"].startswith("The loss is a mean over each sample's tokens, and then over the samples;")
    assert launch["objective"].endswith("clipped below 0.8 and above 1.2; a KL term (k3) weighs 0.04.")


def test_one_line_gives_the_trace_laws_and_the_sentence(project):
    launch = "--launch=train.sh"
    (project / "train.sh").write_text(
        "pkill python\npython prepare.py\ntorchrun --nproc_per_node 8 train.py --model model"
    )
    (project / "prepare.py").write_text("print('the data is ready')")
    (project / "trainconform.toml").unlink()
    done, (result,) = run(project, launch)
    assert done.status == 3 and 'job.rewards = ["FILE.py:FUNCTION"]' in result["reason"]
    (project / "trainconform.toml").write_text('job.rewards = ["train.py:reward"]')
    done, (result,) = run(project, launch)
    assert (done.status, done.report["verdict"]) == (0, "partial"), done
    assert result["not_covered"] == ["launch.gradient", "launch.resume", "launch.layout"]
    assert "(k3) weighs 0.04" in result["objective"]


def test_a_trace_that_was_saved_and_loaded_is_judged_alike(project, monkeypatch):
    from trainconform.fixtures.jobs.language import history

    def through_a_file(trace, name, read=history.run_in):
        storage.save(trace, project.parent / "trace")
        loaded = storage.load(project.parent / "trace")
        kinds.update(type(event).__name__ for event in loaded.events)
        return read(loaded, name)

    kinds, job = set(), settings_in(project).load().job
    monkeypatch.setattr(history, "run_in", through_a_file)
    (project / "train.py").write_text((project / "train.py").read_text().replace("args.beta * kl", "0.5 * kl"))
    launches = ("torchrun --nproc-per-node 2 train.py --model model",)
    options = Options(launches=launches, job=job, timeout=400)
    (launch,) = Examination(Job(project), options, selected=all_laws()).sweep(LAUNCHES, "cpu").launches
    assert launch.reason == "it breaks launch.gradient" and "weighs 0.5." in launch.objective
    assert {"Requested", "Rewarded", "Forwarded", "Differentiated", "Stepped", "Collective", "CheckpointKept"} <= kinds


def test_mistakes_in_the_loop_fail(project):
    text = (project / "train.py").read_text(encoding="utf-8")
    for name, (old, new, _) in MISTAKES.items():
        assert text.count(old) == 1
        (project / f"{name}.py").write_text(text.replace(old, new), encoding="utf-8")
    settings = project / "trainconform.toml"
    settings.write_text(settings.read_text().replace("train.py:reward", "__main__:reward"))
    _, launches = run(project, *(f"--launch=torchrun --nproc-per-node 8 {name}.py --model model" for name in MISTAKES))
    for launch, (_, _, law) in zip(launches, MISTAKES.values(), strict=True):
        assert launch["outcome"] == "failed" and law in launch["reason"], launch["name"]
