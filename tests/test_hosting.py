"""Tests hosting, which lets a trainer run without its cluster: stand-ins, the CUDA shim, blame and loading by path."""

import sys
from importlib import import_module

import pytest
import torch

from tests.commands import trainconform
from trainconform import Adapter, CannotRun
from trainconform.fixtures.checkpoints.families import tiny
from trainconform.fixtures.checkpoints.families.base import clone
from trainconform.fixtures.hosting.host import Host


class BareAdapter(Adapter):
    stand_ins = ("cluster",)
    assumes_cuda = True

    @staticmethod
    def call_wrongly():
        """Raises a TypeError in the adapter's own code."""
        clone()


@pytest.fixture
def host(tmp_path):
    """Gives an active host for a trainer whose source is `tmp_path`."""
    host = Host(BareAdapter(tmp_path))
    with host.active(shim_cuda=True), host.in_this_thread():
        yield host


@pytest.fixture
def import_trainer(host, tmp_path):
    """Gives a function that imports a text as the trainer's only module."""

    def import_text(text):
        (tmp_path / "toy_trainer.py").write_text(text)
        return import_module("toy_trainer")

    return import_text


def test_stand_ins_serve_as_decorators_bases_and_types(import_trainer):
    trainer = import_trainer(
        "from cluster.deep.down import Base, remote\n"
        "@remote(gpus=1)\n"
        "class Actor(Base):\n"
        "    handle: Base | None = None\n"
        "    @remote\n"
        "    def seven(self): return 7\n"
    )
    assert trainer.Actor().seven() == 7 and not hasattr(trainer.Actor(), "anything")


def test_nothing_is_left_behind(tmp_path):
    (tmp_path / "toy_trainer.py").write_text("import cluster")
    adapter = BareAdapter(tmp_path)
    before = (list(sys.path), torch.cuda.current_device, torch.cat)
    with Host(adapter).active(shim_cuda=True):
        import_module("toy_trainer")
        adapter.patch(torch, "cat", None, why="a test")
    assert not {"toy_trainer", "cluster"} & set(sys.modules)
    assert before == (sys.path, torch.cuda.current_device, torch.cat)
    assert [path.name for path in tmp_path.iterdir()] == ["toy_trainer.py"]


def test_a_fresh_model_shares_nothing_that_a_trainer_changes():
    shared, fresh = (make(0, torch.float32, "cpu") for make in (tiny("qwen-image").shared, tiny("qwen-image").fresh))
    assert all(torch.equal(value, fresh.state_dict()[name]) for name, value in shared.state_dict().items())
    assert not set(fresh.modules()) & set(shared.modules())
    assert not {weight.data_ptr() for weight in fresh.parameters()} & {
        weight.data_ptr() for weight in shared.parameters()
    }
    fresh.register_forward_hook(print)
    assert not shared._forward_hooks


def test_a_clone_keeps_frozen_parameters_frozen():
    layer = torch.nn.Linear(1, 1)
    layer.weight.requires_grad_(False)
    assert [parameter.requires_grad for parameter in clone(layer).parameters()] == [False, True]


def test_an_adapters_own_exception_is_told_from_an_answer_of_another_shape(host):
    with pytest.raises(TypeError) as error:
        BareAdapter.call_wrongly()
    with pytest.raises(CannotRun, match="the adapter could not call the trainer"):
        host.classify(error.value)
    with pytest.raises(TypeError) as error:
        clone(object())
    # This file's frame is dropped from the traceback, since the adapter is defined here.
    with pytest.raises(CannotRun, match="the answer has another shape"):
        host.classify(error.value.with_traceback(error.tb.tb_next))


def test_cuda_means_the_cpu(host):
    tensors = [torch.ones(1, device="cuda:0"), torch.ones(1).cuda(), torch.ones(1).to(torch.cuda.current_device())]
    tensors += [torch.nn.Linear(1, 1).to("cuda").weight, torch.ones(1).to(torch.device("cuda"), torch.float64)]
    assert {tensor.device.type for tensor in tensors} == {"cpu"}


def test_torchs_compiler_stack_imports_beside_the_shim(tmp_path):
    (tmp_path / "toy_trainer.py").write_text(
        "def table(t, s):\n    import torch._dynamo\n    assert s is not None\n    return t + 0, s"
    )
    adapter = """from trainconform import Adapter
class A(Adapter):
    contracts, assumes_cuda = ["sigmas"], True
    def sigmas(self, timesteps, sigmas, scale):
        return __import__("toy_trainer").table(timesteps, sigmas)
"""
    (tmp_path / "adapter.py").write_text(adapter)
    assert trainconform("run", "--adapter=adapter.py:A", "--select=sigmas.stored", cwd=tmp_path).status == 0


@pytest.mark.parametrize(
    ("body", "refusal"),
    [
        ("raise ValueError('no')", True),
        ("assert False", True),
        ("one, two = [1]", False),
        ("import fractions; fractions.Fraction('x')", False),
        ("raise RuntimeError('no')", False),
    ],
)
def test_only_the_trainers_own_raise_is_a_refusal(body, refusal, host, import_trainer):
    with pytest.raises(Exception) as error:
        import_trainer(f"def call():\n    {body}").call()
    raised = host.classify(error.value)
    assert (raised.refusal, raised.line) == (refusal, ("toy_trainer.py", 2))


def test_only_the_trainers_own_warnings_are_captured(host, import_trainer):
    import_trainer(
        "import logging, warnings\n"
        "logger = logging.getLogger('quiet'); logger.propagate = False\n"
        "def call():\n"
        "    logger.warning('logged'); logger.info('chatter')\n"
        "    warnings.warn('warned', stacklevel=2); warnings.warn('old', DeprecationWarning)\n"
    ).call()
    import_module("logging").warning("not the trainer's")
    assert host.warnings == ["logged", "warned"]


def test_a_loaded_definition_follows_relative_imports(host, tmp_path):
    (tmp_path / "nested/data").mkdir(parents=True)
    (tmp_path / "nested/sizes.py").write_text("SCALE = 3\n")
    (tmp_path / "nested/data/draw.py").write_text(
        "from ..absent import kernel\nfrom ..sizes import SCALE\ndef scaled(x): return x * SCALE\n"
    )
    assert host.adapter.load("nested/data/draw.py", "scaled")(2) == 6


def test_one_definition_loads_out_of_a_script(host, tmp_path):
    (tmp_path / "train.py").write_text(
        "import math, absent\n"
        "SCALE = 2\n"
        "def helper(x): return math.sqrt(x) * SCALE\n"
        "class Manager(absent.Base):\n"
        "    def start(self): absent.start()\n"
        "    def inner(self, x): return helper(x)\n"
        "    def score(self, x): return self.inner(x) + 1\n"
        "absent.main()\n"
    )
    adapter = host.adapter
    assert adapter.load("train.py", "helper")(9) == 6
    assert adapter.load("train.py", "Manager.score")().score(9) == 7
    with pytest.raises(CannotRun, match=r"does not define Manager\.gone"):
        adapter.load("train.py", "Manager.gone")
