"""`trainconform init` and `trainconform ci`."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig

import pytest
import yaml

from tests.commands import assert_usage_error, checkout, trainconform
from tests.forks import write_fork
from trainconform.runner.settings import settings_in

STAGES = '[stages."deep.gradient"]\nselect = ["gradient"]\neffort = "thorough"\n'


@pytest.fixture
def fork(tmp_path):
    (write_fork(tmp_path / "it's; $(here)") / "trainconform.toml").write_text(f'adapter = "adapter.py:Fork"\n{STAGES}')
    return tmp_path / "it's; $(here)"


def test_init_in_a_known_fork_writes_only_settings(tmp_path):
    (tmp_path / "flow_grpo").mkdir()
    (tmp_path / "flow_grpo/stat_tracking.py").write_text("")
    assert trainconform("init", cwd=tmp_path).status == 0
    assert settings_in(tmp_path).load().adapter == "flow-grpo"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["flow_grpo", "trainconform.toml"]

    file = tmp_path / "trainconform.toml"
    examples = re.findall(r"(?m)^# (\[.*|\S+ = .*)$", file.read_text())
    file.write_text("\n".join(examples))
    settings = settings_in(tmp_path).load()
    assert settings.policies and settings.known_failures and settings.scenarios and settings.stages


def test_init_elsewhere_writes_an_adapter_that_tells_what_is_next(tmp_path):
    trainconform("init", cwd=tmp_path)
    done = trainconform("run", cwd=tmp_path)
    assert done.status == 3 and done.out.count("next, in conformance_adapter.py") == 1


def test_init_overwrites_nothing_unasked(tmp_path):
    (tmp_path / "conformance_adapter.py").write_text("mine")
    assert_usage_error(trainconform("init", cwd=tmp_path), "nothing was written", "--force")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert trainconform("init", "--force", cwd=tmp_path).status == 0


def test_ci_refuses_to_guard_a_fork_with_the_reference_trainer(tmp_path):
    assert_usage_error(trainconform("ci", "github", cwd=tmp_path), "trainconform init")


def test_the_github_workflow(fork):
    requirement = "trainconform @ git+https://example.org/it's: #here.git"
    assert trainconform("ci", "github", "--install", requirement, cwd=fork).status == 0
    jobs = yaml.safe_load((fork / ".github/workflows/conformance.yml").read_text())["jobs"]
    assert list(jobs) == ["stage_a_cpu", "stage_b_cpu", "stage_c_cuda", "stage_deep_gradient", "certificate"]
    assert [name for name, job in jobs.items() if job.get("if") == "${{ inputs.cuda }}"] == ["stage_c_cuda"]
    install, run = (shlex.split(step["run"]) for step in jobs["stage_a_cpu"]["steps"] if "run" in step)
    assert install[-1] == requirement and run[:2] == ["trainconform", "run"]
    assert_usage_error(trainconform("ci", "github", "--force", "--install", "${{ secrets.X }}", cwd=fork), "plain text")


def test_the_github_workflow_passes_actionlint(fork):
    if not shutil.which("actionlint"):
        pytest.skip("needs actionlint")
    trainconform("ci", "github", cwd=fork)
    done = subprocess.run(["actionlint", ".github/workflows/conformance.yml"], cwd=fork, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_gitlab_jobs_leave_out_stages_with_nothing_claimed(fork):
    (fork / "adapter.py").write_text((fork / "adapter.py").read_text() + '    contracts = ["packing"]\n')
    (fork / ".gitlab-ci.yml").write_text("mine")
    assert "include" in trainconform("ci", "gitlab", cwd=fork).out
    jobs = yaml.safe_load((fork / ".gitlab/conformance.yml").read_text())
    assert list(jobs) == [".trainconform", "conformance-stage_a_cpu", "conformance-certificate"]
    stage, certificate = jobs["conformance-stage_a_cpu"], jobs["conformance-certificate"]
    assert certificate["needs"] == ["conformance-stage_a_cpu"]

    assert trainconform(*shlex.split(stage["script"][0])[1:], "--effort=quick", cwd=fork).status == 0
    assert (fork / stage["artifacts"]["reports"]["junit"]).exists()
    assert trainconform(*shlex.split(certificate["script"][0])[1:], cwd=fork).report["verdict"] == "conformant"


def test_miles_files_use_suites_and_labels_that_the_fork_knows(fork):
    assert_usage_error(trainconform("ci", "miles", cwd=fork), "run_suite.py does not exist")
    (fork / "tests/ci").mkdir(parents=True)
    suites = '{H.CPU: ["stage-a-cpu", "slow"], H.CUDA: ["c-8-gpu", "c-2-gpu"]}'
    (fork / "tests/ci/run_suite.py").write_text(f"CI_SUITES = {suites}")
    (fork / "tests/ci/labels.py").write_text('KNOWN_LABELS: dict = {"short": "", "fsdp": ""}')
    trainconform("ci", "miles", cwd=fork)
    assert 'suite="slow", labels=[])' in (fork / "tests/fast/test_conformance_stage_b_cpu.py").read_text()
    assert 'suite="c-2-gpu", labels=["fsdp"])' in (fork / "tests/fast-gpu/test_conformance_stage_c_cuda.py").read_text()


def test_the_real_miles_runner_finds_the_files_and_turns_red_on_a_fault(tmp_path):
    unwanted = shutil.ignore_patterns(".git", "fast", "fast-gpu", "e2e", "flow_grpo")
    fork = shutil.copytree(checkout("miles_diffusion-b5944f5"), tmp_path / "fork", ignore=unwanted)
    assert trainconform("ci", "miles", cwd=fork).status == 0
    environment = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}

    def run_suite(*options):
        command = [sys.executable, "-m", "tests.ci.run_suite", *options]
        return subprocess.run(command, cwd=fork, env=environment, capture_output=True, text=True)

    cuda = "--hw", "cuda", "--suite", "stage-b-3-gpu-h200", "--list-only"
    assert "test_conformance" not in run_suite(*cuda).stdout
    assert "test_conformance_stage_c_cuda.py" in run_suite(*cuda, "--labels", "run-ci-fsdp").stdout
    green = run_suite("--hw", "cpu", "--suite", "stage-a-cpu")
    assert green.returncode == 0 and "1 passed" in green.stdout, green.stdout

    file = fork / "miles/utils/train_data_utils.py"
    file.write_text(file.read_text().replace("all_latents[1:]", "all_latents[:-1]"))
    red = run_suite("--hw", "cpu", "--suite", "stage-a-cpu")
    assert red.returncode != 0 and "FAILED flatten.alignment" in red.stdout
