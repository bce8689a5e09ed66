"""Tests jobs on real ray, and what can go wrong around them."""

import io
import os
import pickle
import signal
import socket
import subprocess
from contextlib import ExitStack
from importlib.util import find_spec

import pytest
import torch

from tests.commands import command, marked_processes, trainconform
from tests.forks import edited_example
from tests.test_hostile_trainers import wait_for
from tests.test_launches import STEP, SYNC, TOY, launched
from trainconform.fixtures.jobs import namespaces
from trainconform.fixtures.jobs.ray import joining, tensors
from trainconform.fixtures.jobs.ray.failures import Failures

pytestmark = [pytest.mark.in_namespaces, pytest.mark.skipif(not find_spec("ray"), reason="needs ray")]

ON_RAY = [
    ("adapter.py", '    scripts = ("*.sh",)\n', '    scripts = ("*.sh",)\n    uses_ray = True\n'),
    ("train.py", "import serving\n", "import ray\nimport serving\n"),
    ("train.py", "serving.Client()", "ray.remote(serving.Client).remote()"),
    ("train.py", SYNC, "    ray.get(server.push.remote(model.state_dict()))\n"),
    ("train.py", "[server.generate(", "[server.generate.remote("),
    ("train.py", "in groups:", "in ray.get(groups):"),
]
HELPER = """
import os

import torch


class Helper:
    def work(self, rank):
        {}

    def __enter__(self):
        pass

    def __exit__(self, *exception):
        try:
            del self.model
        except AttributeError as error:
            raise RuntimeError("it cannot free its model") from error
"""
JOINS = 'torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:29611", rank=rank, world_size=2)'
# The guard lets an actor write no file, so it shows by its name that it has come so far.
RENAMES_ITSELF = "__import__('ctypes').CDLL(None).prctl(15, b'hanging')"
# Those of ray's head, its dashboard and its client's server, and torch's usual one.
USUAL_PORTS = 6379, 8265, 10001, 29500


def toy_on_ray(folder, work=None):
    """Writes the toy trainer on ray. With `work`, two more actors run that statement after the optimizer's step."""
    helpers = "helpers = [ray.remote(helper.Helper).remote() for _ in range(2)]\n"
    edits = [
        ("train.py", "for iteration in", f"import helper\n{helpers}for iteration in"),
        ("train.py", STEP, f"{STEP}    ray.get([one.work.remote(rank) for rank, one in enumerate(helpers)])\n"),
    ]
    toy = edited_example("toy_launch", folder / "toy", *ON_RAY, *(edits if work else ()))
    (toy / "helper.py").write_text(HELPER.format(work))
    return toy


@pytest.mark.parametrize("has_namespaces", [True, False])
def test_a_job_passes_beside_the_users_own_cluster_and_never_calls_it(has_namespaces, tmp_path, monkeypatch):
    if not has_namespaces:
        monkeypatch.setattr(namespaces, "are_allowed", lambda: False)
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")
    toy = toy_on_ray(tmp_path)
    script = toy / "train.py"
    script.write_text(script.read_text().replace("model = ", 'ray.init("127.0.0.1:6379")\nmodel = ', 1))
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", port))) for port in USUAL_PORTS]
        (launch,), findings = launched(toy)
        for server in servers:
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                server.accept()
    assert (launch.outcome, findings) == ("passed", {}), launch.reason


def test_a_job_may_join_twice(tmp_path):
    toy = toy_on_ray(tmp_path)
    script = toy / "train.py"
    script.write_text(script.read_text().replace("model = ", "ray.init()\nray.shutdown()\nray.init()\nmodel = ", 1))
    (launch,), findings = launched(toy)
    assert (launch.outcome, findings) == ("passed", {}), launch.reason


def test_a_job_submits_nothing_to_a_running_cluster(tmp_path):
    toy = toy_on_ray(tmp_path)
    script = toy / "train.py"
    submit = 'from ray.job_submission import JobSubmissionClient\nJobSubmissionClient("http://127.0.0.1:8265")\n'
    script.write_text(script.read_text().replace("model = ", f"{submit}model = ", 1))
    (launch,), _ = launched(toy)
    assert launch.outcome == "error" and "calls on a running cluster" in launch.reason


def test_a_fault_in_what_an_actor_is_sent_is_found(tmp_path):
    toy = toy_on_ray(tmp_path)
    script = toy / "train.py"
    script.write_text(script.read_text().replace("    ray.get(server.push", "    iteration or ray.get(server.push"))
    assert set(launched(toy)[1]) == {"launch.weight-sync", "launch.on-policy"}


@pytest.mark.parametrize(
    ("work", "outcome", "words"),
    [
        ("[][rank]", "failed", "IndexError at helper.py:9"),
        ("with self: [][rank]", "failed", "IndexError at helper.py:9"),
        ("os.kill(os.getpid(), 9)", "error", "ended without an answer"),
        ("__import__('ctypes').string_at(0)", "error", "crashed at helper.py:9"),
        ("import a_library_of_the_cluster", "error", "a_library_of_the_cluster"),
    ],
    ids=["raises", "cannot-clean-up", "killed", "crashes", "lacks-a-library"],
)
def test_an_actor_that_fails_gets_one_message_and_a_whole_report(work, outcome, words, tmp_path):
    done = trainconform("run", *TOY, cwd=toy_on_ray(tmp_path, work))
    (launch,) = done.report["launches"]
    assert launch["outcome"] == outcome and words in done.out and done.status == {"failed": 1, "error": 3}[outcome], (
        done
    )


def test_a_crash_is_named_even_if_the_driver_hears_of_it_first(tmp_path, monkeypatch):
    monkeypatch.setattr(Failures, "note_a_death", lambda *args, **kwargs: None)
    (launch,), _ = launched(toy_on_ray(tmp_path, "__import__('ctypes').string_at(0)"))
    assert (launch.outcome, launch.reason) == ("error", "an actor crashed at helper.py:9")


def test_a_deadlock_of_actors_is_named_without_waiting_for_the_timeout(tmp_path):
    toy = toy_on_ray(tmp_path, f"{JOINS}; rank or torch.distributed.all_reduce(torch.ones(1))")
    done = trainconform("run", *TOY, "--timeout=3600", cwd=toy)
    assert "all_reduce at helper.py:9" in done.checks["launch.same-collectives"]["failure"]["summary"], done


def test_too_little_memory_is_said_before_ray_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(joining, "LEAST_MEMORY", 1 << 50)
    (launch,), findings = launched(toy_on_ray(tmp_path))
    assert (launch.outcome, findings) == ("error", {}) and "GB of free memory" in launch.reason


def test_without_ray_the_report_says_so(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['ray'] = None\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = trainconform("run", *TOY, cwd=toy_on_ray(tmp_path), env={"PYTHONPATH": path})
    assert done.status == 3 and "ray" in done.report["launches"][0]["reason"] and "pip install" in done.out, done


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda ending: ending.name)
def test_ending_the_run_leaves_no_process_of_rays(ending, tmp_path):
    mark, toy = str(tmp_path), toy_on_ray(tmp_path, f"{RENAMES_ITSELF}; sum(iter(int, 1))")
    with subprocess.Popen(
        command("run", *TOY),
        cwd=toy,
        env=os.environ | {"TEST_MARK": mark},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_for(lambda: {"hanging", "raylet", "gcs_server"} <= {one.info["name"] for one in marked_processes(mark)})
        process.send_signal(ending)
    wait_for(lambda: not marked_processes(mark))
    if ending == signal.SIGINT:
        assert "interrupted" in (toy / "conformance-report/report.json").read_text(encoding="utf-8")


def _marked():
    tensor = torch.ones(2)
    tensor.mark = 1
    return tensor


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(12.0).view(3, 4)[1:].bfloat16(),
        torch.arange(12).view(3, 4)[1],
        torch.arange(12).view(3, 4).T,
        torch.tensor(True),
        torch.ones(0, 2),
        torch.ones(2, requires_grad=True),
        _marked(),
    ],
)
def test_a_tensor_arrives_as_it_would_in_torchs_own_pickle(tensor):
    def described(sent):
        return sent.tolist(), sent.dtype, sent.shape, sent.stride(), sent.requires_grad, vars(sent)

    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.dispatch_table = {torch.Tensor: tensors.reduced}
    pickler.dump(tensor)
    assert tensor.untyped_storage().resizable()
    assert described(pickle.loads(file.getvalue())) == described(pickle.loads(pickle.dumps(tensor)))
