"""Tests the adapters of slime and miles on Megatron, and the stand-ins for the parts of Megatron that do not run."""

import shutil
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from tests.commands import checkout
from tests.forks import examine
from trainconform.adapters import Miles, Slime
from trainconform.fixtures.checkpoints.families.causal import fresh_model
from trainconform.fixtures.hosting.host import Host
from trainconform.fixtures.jobs.stand_ins import megatron
from trainconform.fixtures.ranks.lockstep import run_in_lockstep
from trainconform.fixtures.ranks.process_state import ProcessState, globals_of
from trainconform.runner.target import recognise

needs_megatron = pytest.mark.skipif(not megatron.is_installed(), reason="megatron-core is not installed")
SLIME, MILES = "slime-624b824", "miles-31f1ca9"
LOSS, ACTOR = "slime/backends/megatron_utils/loss.py", "slime/backends/megatron_utils/actor.py"


def empty_checkout(folder, *files):
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()
    return folder


def test_miles_is_told_from_miles_diffusion(tmp_path):
    assert recognise(empty_checkout(tmp_path, "miles/backends/megatron_utils/actor.py")) == "miles"
    assert recognise(empty_checkout(tmp_path, "train_diffusion.py")) == "miles-diffusion"


@pytest.mark.parametrize("kind", [Slime, Miles])
@pytest.mark.parametrize("version", [None, "0.21.0"])
def test_without_a_megatron_that_works_the_error_names_the_command(kind, version, tmp_path, monkeypatch):
    def fail(adapter):
        raise AttributeError("__dataclass_fields__")

    source = empty_checkout(tmp_path, "train.py", f"{kind.name}/__init__.py")
    monkeypatch.setattr(megatron, "is_installed", lambda: bool(version))
    monkeypatch.setattr(megatron, "installed_distribution", lambda name: SimpleNamespace(version=version))
    monkeypatch.setattr(kind, "_prepare", fail)
    for check in examine(kind(source), "objective.on-policy").values():
        assert check.outcome == "error" and "'megatron-core>=0.16,<0.17'" in check.message
        assert "seam" not in check.message


def test_each_actor_has_its_own_globals(tmp_path, monkeypatch):
    (tmp_path / "counting.py").write_text("count = 0\ndef up():\n    global count\n    count += 1\n    return count\n")
    monkeypatch.syspath_prepend(tmp_path)
    up = import_module("counting").up
    actor, critic = (ProcessState(globals_of("counting")) for _ in range(2))
    counts = []
    for state in (actor, actor, critic, actor):
        with state.entered():
            counts.append(up())
    assert counts == [1, 2, 1, 3]


@needs_megatron
def test_the_model_joins_a_sequence_as_megatron_deals_it(tmp_path, monkeypatch):
    import torch.distributed as dist
    from megatron.core import parallel_state, utils

    from trainconform.fixtures.jobs.stand_ins.megatron.model import Gpt

    for name, answer in [("group", lambda: dist.group.WORLD), ("world_size", lambda: 2), ("rank", dist.get_rank)]:
        monkeypatch.setattr(parallel_state, f"get_context_parallel_{name}", answer)
    model, tokens = fresh_model(0, "cpu"), torch.arange(2, 14)[None]
    whole = {"tokens": tokens, "logits": model(tokens).logits}

    def difference(rank):
        shard = utils.get_batch_on_this_cp_rank(dict(whole))
        return (Gpt(SimpleNamespace(context_parallel_size=2), model)(shard["tokens"]) - shard["logits"]).abs().max()

    host = Host(Slime(empty_checkout(tmp_path, "slime/__init__.py")))
    assert max(run_in_lockstep(difference, 2, host).results) < 1e-6


def edited(name, folder, file, old, new):
    shutil.copytree(checkout(name), folder / "fork", ignore=shutil.ignore_patterns(".git", "docs", "imgs"))
    text = (folder / "fork" / file).read_text()
    assert old in text
    (folder / "fork" / file).write_text(text.replace(old, new))
    return folder / "fork"


@needs_megatron
@pytest.mark.parametrize(
    ("law", "file", "old", "new"),
    [
        ("on-policy", "slime/backends/megatron_utils/model.py", "func = finalize_model_grads", "func = None"),
        ("layouts", LOSS, "world_size(with_context_parallel=True)", "world_size(with_context_parallel=False)"),
        ("kl", ACTOR, '_switch_model("ref")', '_switch_model("actor")'),
        ("second-batch", ACTOR, "latest model\n        self.weights_backuper.backup(", "latest model\n        str("),
    ],
)
def test_a_fault_in_slimes_job_is_caught(law, file, old, new, tmp_path):
    check = examine(Slime(edited(SLIME, tmp_path, file, old, new)), f"objective.{law}")[f"objective.{law}"]
    assert check.outcome == "failed" and "gae" not in check.failure.case


@needs_megatron
def test_a_job_that_does_not_start_is_no_violation(tmp_path):
    source = edited(SLIME, tmp_path, ACTOR, "        init(args)\n", "        raise ValueError('no such card')\n")
    check = examine(Slime(source), "objective.on-policy")["objective.on-policy"]
    assert check.outcome == "error" and "does not start here" in check.message and "no such card" in check.message


@needs_megatron
def test_miless_megatron_loss_holds_once_masked_samples_count_for_nothing(tmp_path):
    class OnMegatron(Miles):
        policies = tuple(policy for policy in Miles.policies if policy.mode != "fsdp")

    file = "miles/backends/training_utils/loss.py"
    source = edited(MILES, tmp_path, file, "torch.clamp_min(loss_mask.sum(), 1)", "loss_mask.sum()")
    assert examine(OnMegatron(source), "objective.masked")["objective.masked"].outcome == "passed"
