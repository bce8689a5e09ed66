"""Measures whole runs as separate processes, from the command to the report."""

import contextlib
import json
import os
import subprocess
import time
from importlib.util import find_spec

import psutil
import pytest

from benchmarks.audit.against import JOBS, clone_of
from tests.commands import ROOT, checkout, command, trainconform
from trainconform.conformance import all_laws

EIGHT_CONTRACTS = "flatten,sigmas,split,schedule,conditioning,guidance,sde,gradient"
# Launches need libraries that would slow F, so they are timed in an environment of their own.
ALL_BUT_LAUNCH = f"{EIGHT_CONTRACTS},advantages,ranks"


def memory_of_family(process):
    """Sums the memory of a process and its descendants, as PSS if possible, since forked ranks share most pages."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                memory = member.memory_full_info()
                total += getattr(memory, "pss", memory.rss)
    return total


@pytest.fixture
def certify(benchmark, figure, f, tmp_path):
    def run(name, *options, seconds_in_f, gigabytes=3, env=None):
        peaks = [0]

        def once():
            process = psutil.Popen(command("run", *options), cwd=tmp_path, env=env, stdout=subprocess.DEVNULL)
            while True:
                with contextlib.suppress(psutil.TimeoutExpired):
                    return process.wait(0.5)
                peaks.append(memory_of_family(process))

        assert benchmark.pedantic(once, rounds=3) in (0, 1)
        report = json.loads((tmp_path / "conformance-report/report.json").read_text(encoding="utf-8"))
        assert all(check["outcome"] != "error" for check in report["checks"])
        figure(f"{name}: memory", max(peaks) / 1e9, "GB", at_most=gigabytes)
        figure(f"{name}: time", benchmark.stats["median"] / f, "F", at_most=seconds_in_f)
        return report

    return run


@pytest.mark.parametrize(
    ("name", "options", "seconds_in_f", "gigabytes"),
    [
        ("eight contracts", ["--select", EIGHT_CONTRACTS], 3.5, 2),
        ("ranks", ["--select", "ranks"], 6, 3),
        ("every contract", ["--select", ALL_BUT_LAUNCH], 10, 3),
        ("stage-a-cpu", ["--stage", "stage-a-cpu"], 3, 2),
        ("quick effort", ["--select", ALL_BUT_LAUNCH, "--effort", "quick"], 5, 3),
    ],
)
def test_miles_diffusion(name, options, seconds_in_f, gigabytes, certify):
    source = checkout("miles_diffusion-f752c7f")
    certify(f"miles_diffusion, {name}", "--source", source, *options, seconds_in_f=seconds_in_f, gigabytes=gigabytes)


def test_the_reference_at_quick_effort(certify):
    certify("reference, quick effort", "--effort", "quick", seconds_in_f=5)


def test_slime_packing(certify, figure, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('packing imported torch')")
    options = "--source", checkout("slime-bbb198d"), "--select", "packing"
    report = certify("slime, packing", *options, seconds_in_f=2.5, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    # Of one mode, and less the few cases that two of its probes share.
    largest = [sweep["exhaustive"] for sweep in report["coverage"] if sweep["mode"] == "dynamic"]
    figure("slime, packing: different cases", (sum(largest) - 2000) / 1000, "k", at_least=100)


@pytest.mark.parametrize("adapter", ["verl", "trl"])
def test_language_model_trainers(adapter, certify):
    if find_spec(adapter) is None:
        pytest.skip(f"{adapter} is not installed")
    certify(adapter, "--adapter", adapter, seconds_in_f=15)


@pytest.mark.parametrize(("name", "launch"), [("trl_script", ["--launch", "train.py"]), ("grpo_loop", [])])
def test_language_model_scripts(name, launch, certify):
    if find_spec("trl") is None:
        pytest.skip("trl is not installed")
    report = certify(f"examples/{name}", "--source", ROOT / "examples" / name, *launch, seconds_in_f=5)
    assert report["verdict"] == "conformant" and not report["launches"][0]["notes"]


@pytest.mark.parametrize(
    ("name", "recipe", "seconds_in_f"),
    [
        ("verl-1dda039", "examples/grpo_trainer/run_qwen3_8b_fsdp.sh", 20),
        ("slime-624b824", "scripts/run-glm4-9B.sh", 12),
        ("miles-31f1ca9", "scripts/run_qwen3_4b.py", 12),
    ],
)
def test_language_model_recipes(name, recipe, seconds_in_f, certify):
    options = "--source", checkout(name), "--select", "launch", "--launch", recipe
    certify(f"{name}, one recipe", *options, seconds_in_f=seconds_in_f, gigabytes=4)


@pytest.mark.parametrize("script", ["ocr-4gpu-flowgrpo-aligned", "sd3-ocr-sglang", "wan22-pickscore-5gpu"])
def test_one_of_the_launches(script, certify):
    options = "--select", "launch", "--launch", f"scripts/run-diffusion-grpo-{script}.sh"
    certify(f"launch {script}", "--source", checkout("miles_diffusion-b0ab82a"), *options, seconds_in_f=6)


OWN_SAMPLERS = {
    "flow_grpo-a482878": "scripts/multi_node/sd3/main.sh",
    "Flow-Factory-a0b2bc5": "examples/grpo/lora/flux1/default.yaml",
    "DanceGRPO-15cc71d": "scripts/finetune/finetune_flux_grpo.sh",
}


@pytest.mark.parametrize("name", OWN_SAMPLERS)
def test_launches_with_their_own_sampler(name, certify):
    options = "--select", "launch", "--launch", OWN_SAMPLERS[name]
    certify(f"{name}, one launch", "--source", checkout(name), *options, seconds_in_f=6)


@pytest.mark.parametrize(
    ("name", "launch"),
    [
        ("Flow-Factory-a0b2bc5", "examples/grpo/lora/flux2/i2i.yaml"),
        ("Flow-Factory-a0b2bc5", "examples/grpo/lora/flux2_klein_base/default.yaml"),
        ("Flow-Factory-a0b2bc5", "examples/grpo/lora/z_image/default.yaml"),
        ("Flow-Factory-a0b2bc5", "examples/grpo/lora/qwen_image_edit_plus/default.yaml"),
        ("Flow-Factory-a0b2bc5", "examples/grpo/lora/wan21/i2v.yaml"),
        ("Flow-Factory-a0b2bc5", "examples/grpo/full/wan22/i2v.yaml"),
        ("flow_grpo-c419168", "scripts/multi_node/flux_kontext.sh"),
    ],
)
def test_launches_of_each_further_family(name, launch, certify):
    certify(launch, "--source", checkout(name), "--select", "launch", "--launch", launch, seconds_in_f=6)


def test_every_contract_and_all_launches(certify):
    report = certify("miles_diffusion, 6 launches", "--source", checkout("miles_diffusion-b0ab82a"), seconds_in_f=15)
    assert [launch["outcome"] in ("passed", "failed") for launch in report["launches"]] == [True] * 6


@pytest.mark.parametrize(
    ("name", "contracts"), [("miles_diffusion-f752c7f", ALL_BUT_LAUNCH), ("slime-bbb198d", "packing,advantages")]
)
def test_noting_changed_lines(name, contracts, figure, tmp_path):
    def seconds(*more):
        started, options = time.perf_counter(), ("--source", checkout(name), "--select", contracts, *more)
        done = subprocess.run(command("run", *options), cwd=tmp_path, capture_output=True)
        assert done.returncode in (0, 1)
        return time.perf_counter() - started

    figure(f"{name}: --since, against a run without", seconds("--since=HEAD~1") / seconds(), "×", at_most=1.33)


@pytest.mark.parametrize("name", ["trl", "flow-grpo", "grpo", "miles"])
def test_the_comparisons(name, figure, tmp_path):
    checkout((job := JOBS[name]).checkout)
    laws = {law for law in all_laws() if law.startswith("launch.")} - {"launch.unchanged"}

    def timed(clone, selected, *more):
        selected = selected | ({"launch.unchanged"} if more else set())
        started, launch = time.perf_counter(), ("--source", clone, "--launch", job.launch)
        done = trainconform("run", *launch, "--select", ",".join(selected), *more, cwd=tmp_path)
        assert done.status in (0, 1)
        failed = {law for law, check in done.checks.items() if check["outcome"] == "failed"}
        return time.perf_counter() - started, failed

    with clone_of(job) as clone:
        plain, failed = timed(clone, laws - {"launch.layout"})
        with_layout, _ = timed(clone, laws)
        ratios = [("launch.layout", with_layout / plain, 1.3)]
        ratios += [("--against too", timed(clone, laws - failed, "--against=HEAD")[0] / with_layout, 1.6)]
        if failed:
            ratios += [("a failure to inherit", timed(clone, laws, "--against=HEAD")[0] / with_layout, 1.6)]
    with contextlib.ExitStack() as each_is_recorded:
        for what, ratio, target in reversed(ratios):
            each_is_recorded.callback(figure, f"{job.checkout}: with {what}", ratio, "×", at_most=target)
