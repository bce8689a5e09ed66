"""Tests the commands `trainconform init` and `trainconform ci`, and the files that they write."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from argparse import Namespace

import pytest
import yaml
from packaging.version import Version

from tests.commands import assert_usage_error, checkout, committed, trainconform
from tests.forks import write_fork
from trainconform.cli import init, requirements
from trainconform.cli.scaffold import render
from trainconform.runner.journal import Order
from trainconform.runner.settings import settings_in
from trainconform.runner.target import Target

INSTALL = "--install", "trainconform @ git+https://example.org/trainconform.git"
STAGES = '[stages."deep.gradient"]\nselect = ["gradient"]\neffort = "thorough"\n'


@pytest.fixture
def fork(tmp_path):
    (write_fork(tmp_path / "it's; $(here)") / "trainconform.toml").write_text(f'adapter = "adapter.py:Fork"\n{STAGES}')
    return tmp_path / "it's; $(here)"


def rendered(system, extras=()):
    """Renders a CI system's template with one stage on each device."""
    stages = [
        Namespace(name=device, job=f"stage_{device}", device=device, minutes=1, command=["true"], out=device)
        for device in ("cpu", "cuda")
    ]
    install = {"requirement": "./ours", "pins": {"torch": "torch==2", "trl": "trl==9"}, "extras": extras}
    return render(system, stages=stages, against=False, python="3.12", included=False, **install)


def since_in(script, fork, **variables):
    """Runs a CI job's command, and returns what its report says of the changed lines."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | variables | {"PATH": path}
    subprocess.run(["sh", "-c", f"{script} --effort=quick --select=packing"], cwd=fork, env=environment, check=True)
    return json.loads((fork / "conformance-parts/stage_a_cpu/report.json").read_text(encoding="utf-8"))["since"]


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


def test_init_writes_the_sizes_of_launches_as_settings_that_load(tmp_path, monkeypatch):
    found = init.discover_launches(Order(target=Target(adapter="reference", source=None, base=tmp_path), laws=[]))
    monkeypatch.setattr(init, "discover_launches", lambda order: found)
    (tmp_path / "train_diffusion.py").write_text("")
    init.main(Namespace(source=str(tmp_path), pin=False, force=False, launch=None, adapter=None))
    settings = settings_in(tmp_path).load()
    assert len(settings.launches) == 1 and list(settings.scenarios) == [found[0].scenario]


def test_init_saves_a_named_launch_as_it_counts_from_the_source(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/train.py").write_text("")
    leaking = trainconform("init", "--source=project", "--launch=train.py --api-key opensesame", cwd=tmp_path)
    assert_usage_error(leaking, "secret")
    assert trainconform("init", "--source=project", "--launch=project/train.py --name 'a b'", cwd=tmp_path).status == 0
    settings = settings_in(tmp_path / "project").load()
    assert (settings.adapter, settings.launches) == ("job", ["train.py --name 'a b'"])


def test_init_names_no_source_for_an_installed_trainer_and_takes_no_unknown_adapter(tmp_path):
    assert_usage_error(trainconform("init", "--adapter=nonsense", "--launch=train.py", cwd=tmp_path), "nonsense")
    assert trainconform("init", "--adapter=trl", "--launch=train.py", cwd=tmp_path).status == 0
    assert settings_in(tmp_path).load().source is None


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
    cpu_torch, install, run = (shlex.split(step["run"]) for step in jobs["stage_a_cpu"]["steps"] if "run" in step)
    assert install[-1] == requirement and run[:2] == ["trainconform", "run"]
    assert cpu_torch[-2:] == ["$TORCH_CPU_WHEELS", install[4]] and install[4].startswith("torch")
    assert "TORCH_CPU_WHEELS" not in str(jobs["stage_c_cuda"])
    checking_out, python, _, _, running, _ = jobs["stage_a_cpu"]["steps"]
    assert (fork / python["with"]["cache-dependency-path"]).is_file()
    assert checking_out["with"] == {"fetch-depth": 0} and "pull_request.base.sha" in running["env"]["BASE"]
    assert (
        since_in(running["run"], committed(fork), BASE="main").items() >= {"ref": "main", "is_compared": True}.items()
    )
    assert_usage_error(trainconform("ci", "github", "--force", "--install", "${{ secrets.X }}", cwd=fork), "plain text")


@pytest.mark.parametrize("result", ["success", "failure", "cancelled", "skipped"])
def test_the_required_github_job_always_runs_and_passes_only_if_every_stage_did(result):
    jobs = yaml.safe_load(rendered("github"))["jobs"]
    gate = jobs["certificate"]["steps"][-1]
    assert jobs["certificate"]["if"] == gate["if"] == "${{ always() }}"
    assert gate["env"] == {
        "STAGE_CPU": "${{ needs.stage_cpu.result }}",
        "STAGE_CUDA": "${{ inputs.cuda && needs.stage_cuda.result || 'success' }}",
    }
    for stage in gate["env"]:
        results = dict.fromkeys(gate["env"], "success") | {stage: result}
        assert (subprocess.run(["/bin/sh", "-c", gate["run"]], env=results).returncode == 0) == (result == "success")


def test_no_gitlab_job_is_allowed_to_fail():
    text = rendered("gitlab")
    (rule,) = yaml.safe_load(text)["conformance-stage_cuda"]["rules"]
    assert "allow_failure" not in text and list(rule) == ["if"] and "$CONFORMANCE_CUDA" in rule["if"]


def test_the_users_versions_are_installed_after_an_extra_that_limits_them():
    lines = yaml.safe_load(rendered("gitlab", extras=["trl"]))[".trainconform-cpu"]["before_script"]
    assert [shlex.split(line)[4:] for line in lines[-2:]] == [["torch==2", "./ours"], ["torch==2", "trl==9"]]


def test_a_gitlab_file_that_only_mentions_the_command_is_the_forks(fork):
    (fork / ".gitlab-ci.yml").write_text(text := "# To do: run `trainconform ci gitlab`.\ntests: {script: pytest}\n")
    assert trainconform("ci", "gitlab", "--force", *INSTALL, cwd=fork).status == 0
    assert (fork / ".gitlab-ci.yml").read_text() == text and (fork / ".gitlab/conformance.yml").is_file()


def test_the_github_workflow_passes_actionlint(fork):
    if not shutil.which("actionlint"):
        pytest.skip("needs actionlint")
    trainconform("ci", "github", *INSTALL, cwd=fork)
    done = subprocess.run(["actionlint", ".github/workflows/conformance.yml"], cwd=fork, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_gitlab_jobs_leave_out_stages_with_nothing_claimed(fork):
    (fork / "adapter.py").write_text((fork / "adapter.py").read_text() + '    contracts = ["packing"]\n')
    (fork / ".gitlab-ci.yml").write_text("mine")
    assert "include" in trainconform("ci", "gitlab", *INSTALL, cwd=fork).out
    jobs = yaml.safe_load((fork / ".gitlab/conformance.yml").read_text())
    assert list(jobs) == [".trainconform", ".trainconform-cpu", "conformance-stage_a_cpu", "conformance-certificate"]
    stage, certificate = jobs["conformance-stage_a_cpu"], jobs["conformance-certificate"]
    assert certificate["needs"] == ["conformance-stage_a_cpu"]
    joining = {"stage": ".post", "needs": [], "rules": [{"if": "$CI_PIPELINE_SOURCE"}]}
    assert {key: jobs[".trainconform"][key] for key in joining} == joining

    assert jobs[".trainconform"]["variables"] == {"GIT_DEPTH": 0}
    subprocess.run(["sh", "-c", jobs[stage["extends"]]["before_script"][0]], cwd=committed(fork), check=True)
    (fork / jobs[stage["extends"]]["cache"]["paths"][0] / "wheel").touch()
    assert not subprocess.check_output(["git", "status", "--porcelain"], cwd=fork)
    assert since_in(stage["script"][0], fork, CI_MERGE_REQUEST_DIFF_BASE_SHA="main")["is_compared"]
    assert since_in(stage["script"][0], fork) is None
    assert (fork / stage["artifacts"]["reports"]["junit"]).exists()
    absent = fork.parent / "absent"
    absent.mkdir()
    for library in ("torch", "diffusers"):
        (absent / f"{library}.py").write_text("raise ImportError")
    path = os.pathsep.join([str(absent), *filter(None, [os.environ.get("PYTHONPATH")])])
    merged = trainconform(*shlex.split(certificate["script"][0])[1:], cwd=fork, env={"PYTHONPATH": path})
    assert merged.report["verdict"] == "conformant"


def test_a_fork_without_gitlab_jobs_gets_a_pipeline(fork):
    trainconform("ci", "gitlab", *INSTALL, cwd=fork)
    shared = yaml.safe_load((fork / ".gitlab-ci.yml").read_text())[".trainconform"]
    assert shared["stage"] == "test" and "merge_request_event" in shared["rules"][0]["if"]


@pytest.mark.parametrize("system", ["github", "gitlab"])
def test_ci_never_installs_trainconform_by_its_name(system, fork):
    before = sorted(fork.iterdir())
    assert_usage_error(trainconform("ci", system, cwd=fork), "--install 'trainconform @ git+https://")
    assert sorted(fork.iterdir()) == before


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


def test_an_adapter_built_on_a_shipped_one_gets_its_extra_in_ci(tmp_path):
    (tmp_path / "miles").mkdir()
    (tmp_path / "miles/__init__.py").write_text("")
    (tmp_path / "own.py").write_text("from trainconform.adapters import MilesDiffusion\nclass Own(MilesDiffusion): ...")
    (tmp_path / "trainconform.toml").write_text('adapter = "own.py:Own"\nsource = "."')
    assert trainconform("ci", "github", *INSTALL, cwd=tmp_path).status == 0
    assert "trainconform[miles-diffusion]" in (tmp_path / ".github/workflows/conformance.yml").read_text()


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("trainconform[test] @ git+https://example.org/t.git", "trainconform[test,trl]@git+https://example.org/t.git"),
        ("git+ssh://git@example.org/t.git@v1", "trainconform[trl]@git+ssh://git@example.org/t.git@v1"),
        ("./vendor/trainconform", "./vendor/trainconform[trl]"),
        ("./vendor/trainconform[trl,test]", "./vendor/trainconform[test,trl]"),
        ("trainconform-1-py3-none-any.whl", "trainconform-1-py3-none-any.whl[trl]"),
    ],
)
def test_the_extra_joins_each_form_of_requirement(given, written):
    assert requirements.with_extras(given, ["trl"]).replace(" ", "") == written


@pytest.mark.parametrize(
    ("here", "pin"),
    [
        ("2.13.0+cu130", "==2.13.0"),
        ("2.9.0.post1", "==2.9.0.post1"),
        ("2.9.0a0+50eac811a6.nv25.9", "<=2.9.0"),
        ("2.17.0.dev20261201+cpu", "<=2.17.0"),
    ],
)
def test_a_pin_is_one_that_an_index_can_have(here, pin):
    assert requirements.pin("torch", Version(here)) == f"torch{pin}"


def test_the_merging_job_asks_for_every_dependency_but_torch_and_diffusers(fork):
    trainconform("ci", "gitlab", *INSTALL, cwd=fork)
    alone, others = yaml.safe_load((fork / ".gitlab-ci.yml").read_text())["conformance-certificate"]["before_script"]
    assert shlex.split(alone)[-2:] == ["--no-deps", INSTALL[1]]
    (fork / "trainconform-9.dist-info").mkdir()
    needs = "".join(f"Requires-Dist: {line}\n" for line in ["diffusers", "new>=1", "rich", "torch>=2.4"])
    (fork / "trainconform-9.dist-info/METADATA").write_text(f"Name: trainconform\nVersion: 9\n{needs}")
    listing = others.rpartition("|")[0].replace("python", shlex.quote(sys.executable), 1)
    assert subprocess.check_output(["sh", "-c", listing], cwd=fork, text=True).split() == ["new>=1", "rich"]
