"""Tests the gradient clip, accumulation and precision that accelerate's launcher and DeepSpeed give a job."""

import json

import pytest
import torch

from tests.commands import checkout_to_launch, trainconform
from tests.forks import example_fixture
from tests.test_launches import launched
from trainconform.contract.errors import BrokenLaunch, NotSupported
from trainconform.fixtures.jobs.accelerate import exported, precision_of
from trainconform.fixtures.jobs.scripts.reading import read_launch
from trainconform.fixtures.jobs.stand_ins.precision import cast_on_every_forward

pytest.importorskip("peft")

DEEPSPEED = "distributed_type: DEEPSPEED\nnum_processes: 8\n"
STEP = "    optimizer.step()\n"
# The usual loop under accelerate. The real job has 4 batches of 3 timesteps a step, and the shrunk one fewer.
BY_ACCELERATE = [
    ("train.py", '"--clip": 0.2', '"--clip": 0.2, "--norm": 1.0'),
    ("adapter.py", '"clip_range": "--clip"', '"clip_range": "--clip", "max_grad_norm": "--norm"'),
    (
        "train.py",
        "accelerator = Accelerator(mixed_precision=args.precision)",
        "import os\n"
        "backwards = args.prompts * args.samples // int(os.environ['WORLD_SIZE']) // args.batch * args.steps\n"
        "accelerator = Accelerator(mixed_precision=args.precision, gradient_accumulation_steps=backwards)",
    ),
    ("train.py", "accelerator.sync_gradients = ", "is_last = "),
    (
        "train.py",
        "accelerator.backward(loss.mean() / (len(batches) * args.steps))",
        "with accelerator.accumulate(): accelerator.backward(loss.mean())",
    ),
    ("train.py", STEP, f"    accelerator.clip_grad_norm_(model.parameters(), args.norm)\n{STEP}"),
]
PASSES_ITS_LIMIT_ON = (
    "train.py",
    "if accelerator.state.deepspeed_plugin:\n",
    "if accelerator.distributed_type == 'DEEPSPEED':\n"
    "    accelerator.state.deepspeed_plugin.deepspeed_config['gradient_clipping'] = args.norm\n",
)
LOW_LIMIT = "train.sh", "--precision bf16", "--precision bf16 --norm 0.01"
TAKES_NO_PRECISION = "train.py", "mixed_precision=args.precision, ", ""


def started(flags):
    return "train.sh", "--use_deepspeed", flags


toy = example_fixture("toy_sampler")


@pytest.fixture
def variables(tmp_path):
    def of(flags, config=None):
        (tmp_path / "train.py").touch()
        (tmp_path / "config.yaml").write_text(config or "")
        (tmp_path / "run.sh").write_text(
            f"accelerate launch {'--config_file config.yaml' * bool(config)} {flags} train.py"
        )
        command = read_launch(tmp_path / "run.sh", tmp_path, lambda entry: entry.endswith("train.py"))
        return {name.removeprefix("ACCELERATE_"): value for name, value in exported(command.accelerate).items()}

    return of


def test_a_flag_wins_over_the_config_file(variables):
    config = (
        f"{DEEPSPEED}mixed_precision: fp16\ndeepspeed_config: {{gradient_clipping: 2, gradient_accumulation_steps: 3}}"
    )
    got = variables("--gradient-clipping=0.5", config)
    assert (got["USE_DEEPSPEED"], got["MIXED_PRECISION"]) == ("true", "fp16")
    assert (got["GRADIENT_CLIPPING"], got["GRADIENT_ACCUMULATION_STEPS"]) == ("0.5", "3")


def test_a_config_in_its_authors_copy_of_the_checkout_is_found_here(variables, tmp_path):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/one.yaml").write_text("distributed_type: NO\nnum_processes: 1\nmixed_precision: fp16")
    assert variables("--config_file /home/author/fork/configs/one.yaml") == {"MIXED_PRECISION": "fp16"}


def test_without_deepspeed_only_the_precision_is_passed_on(variables):
    flags = "--multi_gpu --gradient_accumulation_steps 4 --mixed_precision bf16"
    assert variables(flags, DEEPSPEED) == {"MIXED_PRECISION": "bf16"}


@pytest.mark.parametrize(
    ("flags", "config", "trouble", "words"),
    [
        ("--config_file gone.yaml", None, BrokenLaunch, "gone.yaml does not exist"),
        ("--use_deepseed", None, BrokenLaunch, "no option --use_deepseed"),
        ("--use_deepspeed --multi_gpu", None, BrokenLaunch, "exclude each other"),
        ("", f"{DEEPSPEED}gradient_accumulation_steps: 4", BrokenLaunch, "unknown keys"),
        ("--config_file /only/its/author/has/this.yaml", None, NotSupported, "not on this machine"),
        ("--gradient_clipping $(cat limit)", DEEPSPEED, NotSupported, "gradient_clipping"),
        ("--multi_gpu $(cat flags)", None, NotSupported, "cannot resolve"),
    ],
)
def test_what_accelerate_rejects_or_reading_cannot_tell_is_said(variables, flags, config, trouble, words):
    with pytest.raises(trouble, match=words):
        variables(flags, config)


@pytest.mark.parametrize(("enabled", "precision"), [("auto", "bf16"), (False, "fp32")])
def test_deepspeeds_json_decides_the_precision_unless_it_says_auto(enabled, precision, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"bf16": {"enabled": enabled}}))
    given = {"USE_DEEPSPEED": "true", "MIXED_PRECISION": "bf16", "DEEPSPEED_CONFIG_FILE": "ds.json"}
    assert precision_of({f"ACCELERATE_{name}": value for name, value in given.items()}, tmp_path) == precision


@pytest.mark.parametrize(
    "edits",
    [
        pytest.param([started("--use_deepspeed --gradient_accumulation_steps 12")], id="config and options agree"),
        pytest.param([LOW_LIMIT, PASSES_ITS_LIMIT_ON], id="the trainer fills in the config"),
        pytest.param(
            [LOW_LIMIT, TAKES_NO_PRECISION, started("--multi_gpu --mixed_precision bf16")], id="without DeepSpeed"
        ),
    ],
)
def test_a_job_that_gets_what_its_options_say_passes_with_its_norm_limit_judged(edits, toy):
    (launch,), found = launched(toy(*BY_ACCELERATE, *edits))
    assert (launch.outcome, found) == ("passed", {}) and "--norm" not in launch.unjudged


@pytest.mark.parametrize(
    ("edits", "deepspeed_json", "expected", "got"),
    [
        pytest.param([LOW_LIMIT], None, "0.01", "1.0", id="the default limit"),
        pytest.param([], {"gradient_clipping": "auto"}, "12", "1", id="a JSON without accumulation"),
        pytest.param(
            [],
            {"gradient_clipping": "auto", "gradient_accumulation_steps": "auto", "bf16": {"enabled": False}},
            "bf16",
            "fp32",
            id="a JSON without bf16",
        ),
        pytest.param(
            [
                started("--multi_gpu"),
                ("train.sh", "accelerate ", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS=6 accelerate "),
            ],
            None,
            "12",
            "6",
            id="a variable that suits only the shrunk job",
        ),
    ],
)
def test_an_option_that_a_config_overrules_fails(edits, deepspeed_json, expected, got, toy):
    named = [started("--use_deepspeed --deepspeed_config_file ds.json")] if deepspeed_json else []
    folder = toy(*BY_ACCELERATE, *edits, *named)
    (folder / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}, **(deepspeed_json or {})}))
    _, found = launched(folder)
    assert (found["launch.options"].expected, found["launch.options"].got) == (expected, got)


def test_under_deepspeed_a_loop_that_accumulates_by_hand_steps_on_every_backward_pass(toy):
    _, found = launched(toy(("train.py", "accelerator.sync_gradients = ", "is_last = ")))
    assert "launch.trains-once" in found


@pytest.mark.parametrize(("narrowed", "broken"), [("not weight.requires_grad", []), ("True", ["launch.options"])])
def test_only_trained_weights_need_the_master_dtype_where_frozen_ones_are_cast(narrowed, broken, toy):
    cast = f"for weight in lora.parameters():\n    if {narrowed}: weight.data = weight.data.to(dtype)\n"
    dtype = "dtype = torch.bfloat16 if args.precision == 'bf16' else torch.float32\n"
    edits = [
        (
            "adapter.py",
            '"optimizer": "adamw"',
            '"optimizer": "adamw", "master_precision": "fp32", "casts_frozen": True',
        ),
        ("train.py", "model, optimizer =", f"{dtype}{cast}model, optimizer ="),
    ]
    assert list(launched(toy(*edits))[1]) == broken


def test_autocast_keeps_no_old_weights_where_it_stands_in_for_a_backends_cast():
    layer = torch.nn.Linear(1, 1, bias=False)
    cast_on_every_forward(layer)
    with torch.autocast("cpu", torch.bfloat16):
        layer(torch.ones(1, 1))
        layer.weight.data.fill_(2)
        assert layer(torch.ones(1, 1)).item() == 2


def test_flow_factorys_frozen_weights_may_be_narrower_than_its_master_weights(tmp_path):
    launch = "examples/grpo/full/sd3_5/default.yaml --model.master_weight_dtype fp32"
    options = "--select", "launch", "--effort", "quick", "-n", "1", "--launch", launch
    done = trainconform("run", "--source", checkout_to_launch("Flow-Factory-a0b2bc5"), *options, cwd=tmp_path)
    assert done.status == 0 and {"launch.options", "launch.gradient"} <= done.ids("passed"), done


@pytest.mark.parametrize(("limit", "failed"), [(0.01, {"launch.options"}), (1.0, set())])
def test_flow_factory_clips_at_deepspeeds_limit_whatever_its_option_says(limit, failed, tmp_path):
    launch = f"examples/grpo/lora/flux1/default.yaml --train.max_grad_norm {limit}"
    options = "--select", "launch", "--effort", "quick", "-n", "1", "--launch", launch
    done = trainconform("run", "--source", checkout_to_launch("Flow-Factory-a0b2bc5"), *options, cwd=tmp_path)
    assert (done.status, done.ids("failed")) == (len(failed), failed), done
