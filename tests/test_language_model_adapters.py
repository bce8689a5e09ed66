"""Tests the verl and TRL adapters on the installed packages, and on edited copies of them."""

import importlib.util
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.forks import examine, with_outcome
from trainconform import CannotRun, policies
from trainconform.adapters import Trl, Verl
from trainconform.fixtures.adapters.verl.modes import Mode
from trainconform.fixtures.hosting.host import Host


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


def modes_of(adapter, contract):
    with Host(adapter).active():
        return [policy.mode for policy in adapter.policies_for(contract)]


def verl_whose_agg_loss(body, folder):
    (folder / "verl/workers").mkdir(parents=True)
    (folder / "verl/trainer/ppo").mkdir(parents=True)
    (folder / "verl/__init__.py").touch()
    (folder / "verl/workers/engine_workers.py").touch()
    (folder / "verl/trainer/ppo/core_algos.py").write_text(f"def agg_loss(loss_mat, loss_mask, loss_agg_mode):{body}")
    return Verl(folder)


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
    checks = examine(kind(tmp_path), *kind(tmp_path).contracts)
    assert {(check.outcome, check.message.partition(":")[0]) for check in checks.values()} == {
        ("error", f"{kind.name} 0.0.7")
    }


@pytest.mark.parametrize(("kind", "mode"), [(Trl, "dapo"), (Verl, "engine_token-mean")])
def test_the_whole_loop_runs_offline_and_writes_nothing(kind, mode, connections, tmp_path, monkeypatch):
    installed(kind.name)
    monkeypatch.chdir(tmp_path)
    checks = examine(only(kind, mode)(), "tokens.micro-batch-size", "tokens.ranks") | examine(kind(), "objective.kl")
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
        (Verl, "padded", "split.layout", ("protocol.py", "[data] + padding_protos", "padding_protos + [data]")),
        (Verl, "balanced", "split.conserves", ("trainer/ppo/ray_trainer.py", "[1::2][::-1]", "[:-1:2]")),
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


ALGORITHMS, LOSSES, GRPO = "trainer/ppo/core_algos.py", "workers/utils/losses.py", "trainer/grpo_trainer.py"
WHOLE_STEP = "loss_agg_mode=config.loss_agg_mode, **config.global_batch_info"


@pytest.mark.parametrize(
    ("kind", "mode", "law", "edit"),
    [
        (Trl, "dapo", "tokens.ranks", (GRPO, "advantages[process_slice]", "advantages[: len(prompts)]")),
        (Trl, "default", "objective.on-policy", (GRPO, "advantages[process_slice]", "advantages[: len(prompts)]")),
        (Trl, "default", "objective.second-batch", (GRPO, "== 0 or self._buffered", "== 0 and self._buffered")),
        (Trl, "default", "objective.kl", (GRPO, "+ self.beta * per_token_kl", "- self.beta * per_token_kl")),
        (
            Verl,
            "engine_token-mean",
            "tokens.masked",
            (ALGORITHMS, "verl_F.masked_sum(loss_mat, loss_mask) / batch_num", "loss_mat.sum() / batch_num"),
        ),
        (
            Verl,
            "engine_seq-mean-token-sum-norm",
            "tokens.oracle",
            (ALGORITHMS, "if loss_scale_factor is None:", "if True:"),
        ),
        (
            Verl,
            "v1",
            "objective.clipping",
            (ALGORITHMS, "1 - cliprange_low, 1 + cliprange_high", "1 - cliprange_high, 1 + cliprange_low"),
        ),
        (Verl, "v1", "objective.kl", (LOSSES, WHOLE_STEP, "loss_agg_mode=config.loss_agg_mode")),
    ],
)
def test_the_adapter_repairs_nothing(kind, mode, law, edit, tmp_path):
    (check,) = examine(only(kind, mode, "grpo", "group-std")(edited(kind.name, tmp_path, *edit)), law).values()
    assert check.outcome == "failed" and "gradient" in check.message, check.message


def test_verls_legacy_driver_holds_and_leaves_rejected_tokens_out():
    class Legacy(Verl):
        policies = (policies.Objective(mode="legacy", gspo="token"),)

    installed("verl")
    checks = examine(Legacy(), "objective.corrections", "objective.estimators")
    assert with_outcome(checks, "passed") == set(checks)


def test_a_loop_that_reads_an_unknown_input_is_an_error(tmp_path):
    edit = ("workers/utils/losses.py", 'data["old_log_probs"]', 'data["a_new_field"]')
    (check,) = examine(only(Verl, "engine_token-mean")(edited("verl", tmp_path, *edit)), "tokens.oracle").values()
    assert check.outcome == "error"
    assert "a_new_field" in check.message


AGG_LOSS = """
    if loss_agg_mode == 'token-mean':
        return loss_mat.mean()
    raise ValueError('no such mode: ' + loss_agg_mode)
"""


def test_an_aggregation_that_verl_promises_stays_a_mode_when_its_loss_refuses_it(tmp_path):
    adapter = verl_whose_agg_loss(AGG_LOSS, tmp_path)
    (tmp_path / "verl/workers/config").mkdir()
    (tmp_path / "verl/workers/config/actor.py").write_text('valid = ["token-mean", "token-sum"]')
    assert {"engine_token-sum", "engine_seq-mean-token-sum"} <= set(modes_of(adapter, "tokens"))


def test_an_aggregation_that_an_older_verl_does_not_promise_is_no_mode(tmp_path):
    assert "engine_token-sum" not in modes_of(verl_whose_agg_loss(AGG_LOSS, tmp_path), "tokens")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "loss_agg_mode=loss_agg_mode, **config.global_batch_info",
            'loss_agg_mode="seq-mean-token-mean", **config.global_batch_info',
        ),
        ('@register_policy_loss("gspo")', ""),
    ],
    ids=["ignores the aggregation", "is not registered"],
)
def test_a_regression_of_verls_gspo_does_not_declare_itself_lawful(old, new, tmp_path):
    text = (installed("verl") / ALGORITHMS).read_text(encoding="utf-8")
    gspo = text[text.index('@register_policy_loss("gspo")') : text.index('@register_policy_loss("sapo")')]
    fork = edited("verl", tmp_path, ALGORITHMS, gspo, gspo.replace(old, new))
    check = examine(Verl(fork), "objective.clipping")["objective.clipping"]
    assert check.outcome == "failed" and "gspo" in check.failure.case


READS_ENV_MASK = 'extra_fields.pop("env_mask", None)'


def test_a_trl_that_loses_env_mask_gets_an_error_and_not_fewer_cases(tmp_path):
    fork = edited("trl", tmp_path, "trainer/grpo_trainer.py", READS_ENV_MASK, "None")
    for check in examine(Trl(fork), "tokens.oracle", "objective.masked").values():
        assert check.outcome == "error" and "takes no completions with an env_mask" in check.message


def test_a_trl_that_never_calls_the_rollout_func_cannot_run(tmp_path):
    fork = edited("trl", tmp_path, "trainer/grpo_trainer.py", "if self.rollout_func is not None:", "if False:")
    with pytest.raises(CannotRun, match="from a rollout_func"):
        modes_of(Trl(fork), "tokens")


@pytest.mark.parametrize(
    "instead",
    ["1 / 0", f"{READS_ENV_MASK} and None", 'extra_fields.get("env_mask")'],
    ids=["crashes", "loses the mask", "shows it to the rewards too"],
)
def test_a_trl_that_knows_env_mask_keeps_its_modes(instead, tmp_path):
    fork = edited("trl", tmp_path, "trainer/grpo_trainer.py", READS_ENV_MASK, instead)
    assert modes_of(Trl(fork), "tokens") == ["dapo", "grpo", "dr_grpo", "bnpo"]


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("actor", Mode("actor")),
        ("actor_token-sum", Mode("actor", "token-sum")),
        ("engine_a-forks-own", Mode("engine", "a-forks-own")),
        ("engine_seq-mean-token-mean_dynamic", Mode("engine", "seq-mean-token-mean", dynamic=True)),
        ("engine_token-mean_dynamic_padded", Mode("engine", "token-mean", dynamic=True, padded=True)),
    ],
)
def test_a_verl_mode_and_its_name_give_each_other(name, mode):
    assert (Mode.named(name), mode.name) == (mode, name)


def test_the_options_of_a_verl_mode_come_in_any_order():
    assert Mode.named("engine_token-mean_padded_dynamic") == Mode.named("engine_token-mean_dynamic_padded")


def check_of_declared(policy, law):
    class Declaring(Verl):
        policies = (policy,)

    installed("verl")
    (check,) = examine(Declaring(), law).values()
    return check


@pytest.mark.parametrize(
    ("mode", "aggregation"),
    [("engine_seq-mean-token-mean_dynamic", "sequence-mean"), ("engine_token-mean_dynamic_padded", "token-mean")],
)
def test_a_subclass_may_declare_a_verl_mode_that_is_not_offered(mode, aggregation):
    check = check_of_declared(policies.Tokens(mode=mode, aggregation=aggregation, ragged="refuse"), "tokens.oracle")
    assert check.outcome == "passed", check.message


@pytest.mark.parametrize(
    ("policy", "law", "why"),
    [
        (policies.Tokens(mode="critic_token-mean"), "tokens.oracle", "the worker must be engine or actor"),
        (policies.Tokens(mode="engine"), "tokens.oracle", "it names no aggregation"),
        (policies.Tokens(mode="engine_token-meen"), "tokens.oracle", "it names no aggregation"),
        (policies.Packing(mode="inputs", planner="per-rank"), "packing.cap", "the worker must be engine or actor"),
    ],
)
def test_an_unknown_verl_mode_is_an_error_that_says_why(policy, law, why):
    check = check_of_declared(policy, law)
    assert check.outcome == "error"
    assert f"has no mode {policy.mode!r}: {why}" in check.message


@pytest.mark.parametrize(("kind", "method"), [(Trl, "train_tokens"), (Trl, "policies_for"), (Verl, "train_tokens")])
def test_a_subclass_that_follows_a_moved_seam_claims_what_its_base_claims(kind, method):
    assert type("Fork", (kind,), {method: lambda *args: None})().contracts == kind().contracts
