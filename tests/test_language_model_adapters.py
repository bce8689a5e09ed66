"""The verl and TRL adapters on the installed packages, and on edited copies of them."""

import importlib.util
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.forks import examine, with_outcome
from trainconform.adapters import Trl, Verl


def installed(package):
    spec = importlib.util.find_spec(package)
    if spec is None:
        pytest.skip(f"{package} is not installed")
    return Path(spec.origin).parent


def only(kind, *modes):
    class Narrowed(kind):
        def policies_for(self, contract):
            return [policy for policy in super().policies_for(contract) if policy.mode in modes]

    return Narrowed


def edited(package, folder, file, old, new):
    shutil.copytree(installed(package), folder / package)
    source = (folder / package / file).read_text(encoding="utf-8")
    if old not in source:
        pytest.skip(f"the installed {package} has no {old!r} to edit")
    (folder / package / file).write_text(source.replace(old, new), encoding="utf-8")
    return folder


@pytest.fixture
def connections(monkeypatch):
    tried = []

    def refuse(*args, **kwargs):
        tried.append(args)
        raise OSError("no network in this test")

    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    return tried


def test_importing_the_adapters_imports_no_trainer():
    script = "import sys, trainconform.adapters; print({'torch', 'transformers', 'trl', 'verl'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("kind", [Trl, Verl])
def test_a_release_that_cannot_be_driven_is_an_error_that_names_it(kind, tmp_path):
    (tmp_path / kind.name).mkdir()
    (tmp_path / kind.name / "__init__.py").touch()
    (tmp_path / f"{kind.name}-0.0.7.dist-info").mkdir()
    (tmp_path / f"{kind.name}-0.0.7.dist-info/METADATA").write_text(f"Name: {kind.name}\nVersion: 0.0.7\n")
    checks = examine(kind(tmp_path), *kind.contracts)
    assert {(check.outcome, check.message.partition(":")[0]) for check in checks.values()} == {
        ("error", f"{kind.name} 0.0.7")
    }


@pytest.mark.parametrize(("kind", "mode"), [(Trl, "dapo"), (Verl, "engine_token-mean")])
def test_the_whole_loop_runs_offline_and_writes_nothing(kind, mode, connections, tmp_path, monkeypatch):
    installed(kind.name)
    monkeypatch.chdir(tmp_path)
    checks = examine(only(kind, mode)(), "tokens.micro-batch-size", "tokens.ranks")
    assert with_outcome(checks, "passed") == set(checks)
    assert not connections
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "mode", "law", "edit"),
    [
        (Trl, "dapo", "tokens.ranks", ("trainer/grpo_trainer.py", " / self.accelerator.num_processes", "")),
        (Trl, "group-std", "advantages.oracle", ("trainer/grpo_trainer.py", "std_rewards + 1e-4", "std_rewards + 1")),
        (
            Trl,
            "default",
            "prompts.varies",
            ("trainer/grpo_trainer.py", "shuffle=self.shuffle_dataset", "shuffle=False"),
        ),
        (
            Verl,
            "engine",
            "packing.equal-counts",
            ("workers/engine/fsdp/transformer_impl.py", "same_micro_num_in_dp=True", "same_micro_num_in_dp=False"),
        ),
        (
            Verl,
            "engine_seq-mean-token-mean",
            "tokens.oracle",
            ("trainer/ppo/ray_trainer.py", "global_batch_size=ppo_mini_batch_size", "global_batch_size=len(batch)"),
        ),
    ],
)
def test_a_fault_in_the_trainers_own_calls_is_not_hidden(kind, mode, law, edit, tmp_path):
    (check,) = examine(only(kind, mode)(edited(kind.name, tmp_path, *edit)), law).values()
    assert check.outcome == "failed", check.message
    assert "crashed" not in check.message


def test_a_loop_that_reads_an_unknown_input_is_an_error(tmp_path):
    edit = ("workers/utils/losses.py", 'data["old_log_probs"]', 'data["a_new_field"]')
    (check,) = examine(only(Verl, "engine_token-mean")(edited("verl", tmp_path, *edit)), "tokens.oracle").values()
    assert check.outcome == "error"
    assert "a_new_field" in check.message
