"""Tests the comparisons of layouts and of commits, on jobs whose loss the oracle does not know."""

import shutil

import pytest

from tests.commands import ROOT, committed, trainconform
from tests.forks import edited_example
from tests.test_against import edit
from tests.test_language_model_adapters import installed
from tests.test_launches import launched

LAYOUT, UNCHANGED = "launch.layout", "launch.unchanged"
IN_MICRO_BATCHES = (
    ("args = parser", """parser.add_argument("--micro-batch", type=int, default=4)
parser.add_argument("--mean", default="step")
args = parser"""),
    ("""        loss = (((args.beta * kl - gain) * mask).sum(1) / mask.sum(1)).mean()
""", """        losses, tokens = (args.beta * kl - gain).tanh() * mask, mask.sum()
        distributed.all_reduce(tokens)
        parts = list(zip(losses.split(args.micro_batch), mask.split(args.micro_batch)))
        loss = {
            "step": losses.sum() * ranks / tokens,
            "noisy": (losses * torch.rand_like(losses)).sum() * ranks / tokens,
            "micro-batch": sum(part.sum() / kept.sum() for part, kept in parts) / len(parts),
            "rank": losses.sum() / mask.sum(),
            "scaled": losses.sum() / tokens,
        }[args.mean]
"""),
)  # fmt: skip
# The loss noises each sample anew, at a timestep of its own, as DiffusionNFT does.
WITH_FRESH_NOISE = [
    (
        "train.py",
        "            log_prob = transition(latents[step], step",
        "            noised = latents[-1] + torch.rand(len(advantage), 1, 1, 1) * torch.randn_like(latents[-1])\n"
        "            log_prob = transition(noised, step",
    ),
    ("train.py", "torch.exp(log_prob - log_probs[step])", "(log_prob / 100).exp()"),
    ("adapter.py", '"lora_as_built": True', '"lora_as_built": True, "algorithm": "our own"'),
]


@pytest.fixture
def project(tmp_path):
    installed("trl")
    from tests.trl_jobs import lay_out

    return lay_out(tmp_path / "project")


def run(project, *options):
    return trainconform("run", "--source", project, "--timeout=400", *options, cwd=project.parent)


def toy_against_its_edit(tmp_path, before, old, new):
    pytest.importorskip("peft")
    folder = committed(edited_example("toy_sampler", tmp_path / "toy", *before))
    edit(folder / "train.py", old, new)
    return trainconform("run", "--adapter=adapter.py:Toy", "--against=main", f"--select={UNCHANGED}", cwd=folder)


def test_a_token_mean_by_micro_batch_fails_under_a_loss_without_a_formula(project):
    launches = "SoftByMicroBatch loss_type=sapo", "GRPOTrainer loss_type=sapo steps_per_generation=8"
    launches += ("GRPOTrainer loss_type=bnpo",)
    done = run(project, *(f"--launch=train.py {launch}" for launch in launches))
    faulty, lawful, declared = done.report["launches"]
    assert faulty["reason"] == f"it breaks {LAYOUT}" and "launch.gradient" in faulty["not_covered"], done
    assert "depends on how its samples are split" in done.out and "--set launch.layout=dependent" in done.out
    assert LAYOUT in lawful["held"] and LAYOUT not in declared["held"]
    assert declared["outcome"] == "passed" and "declared to depend" in declared["unjudged"]["the layout"]


def test_the_settings_name_the_options_that_split_a_loop_of_ones_own(tmp_path):
    installed("trl")
    from tests.small_files import text_files

    project = shutil.copytree(ROOT / "examples/grpo_loop", tmp_path / "project")
    text_files(project / "model")
    for old, new in IN_MICRO_BATCHES:
        edit(project / "train.py", old, new)
    settings = 'job.rewards = ["train.py:reward"]\njob.options.max-grad-norm = "--max-norm"\n'
    (project / "trainconform.toml").write_text(settings)
    launch = "--launch=torchrun --nproc-per-node 8 train.py --model model --mean"
    (result,) = run(project, f"--select={LAYOUT}", f"{launch} rank").report["launches"]
    assert result["not_covered"] == [LAYOUT] and "`batch-per-rank`" in result["unjudged"]["the layout"]
    settings += 'job.options.batch-per-rank = "--prompts"\njob.options.micro-batch-size = "--micro-batch"\n'
    (project / "trainconform.toml").write_text(settings)
    means = {"step": "passed", "noisy": "passed", "micro-batch": "failed", "rank": "failed", "scaled": "failed"}
    results = run(project, f"--select={LAYOUT}", *(f"{launch} {mean}" for mean in means)).report["launches"]
    assert [(result["outcome"], result["not_covered"]) for result in results] == [(to, []) for to in means.values()]


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ("loss.mean()", "loss.flip(0).mean()", "passed"),
        ("loss.mean()", "loss.sum()", "failed"),
        (
            "            loss = ",
            "            advantage = advantage / advantage.abs().max()\n            loss = ",
            "failed",
        ),
        ("torch.randn_like(latents[-1])", "torch.empty_like(latents[-1]).normal_()", "not judged"),
    ],
)
def test_the_noise_of_a_job_that_samples_by_itself_is_held_fixed(old, new, outcome, tmp_path):
    pytest.importorskip("peft")
    folder = edited_example("toy_sampler", tmp_path / "toy", *WITH_FRESH_NOISE, ("train.py", old, new))
    (launch,), found = launched(folder)
    assert (LAYOUT in launch.held, list(found)) == (outcome == "passed", [LAYOUT] * (outcome == "failed")), launch
    assert ("follow the split" in launch.unjudged.get("the layout", "")) == (outcome == "not judged")


@pytest.mark.parametrize(("noise", "outcome"), [("noise.flip(0)", "passed"), ("noise[:1].expand_as(noise)", "failed")])
def test_the_same_noise_for_other_rows_is_no_change_and_shared_noise_is_one(noise, outcome, tmp_path):
    one_timestep = "train.py", "torch.rand(len(advantage), 1, 1, 1) * torch.randn_like(latents[-1])", "NOISE"
    drawn = "train.py", "NOISE", "(lambda noise: noise)(torch.randn_like(latents[-1]))"
    done = toy_against_its_edit(tmp_path, [*WITH_FRESH_NOISE, one_timestep, drawn], "noise: noise", f"noise: {noise}")
    assert done.checks[UNCHANGED]["outcome"] == outcome, done


def test_a_mended_evaluation_is_told_as_that_and_not_by_the_noise_that_it_draws(tmp_path):
    from tests.test_own_sampler import EVALUATES

    raises = "train.py", "    if args.evaluates:\n", "    if args.evaluates:\n        args.evaluation_steps\n"
    done = toy_against_its_edit(tmp_path, [*EVALUATES, raises], "args.evaluation_steps", "args.steps")
    assert done.checks[UNCHANGED]["message"] == "the job's evaluation no longer raises", done


def test_a_new_option_whose_default_is_the_old_constant_is_no_change(tmp_path):
    known_to_the_launcher = "adapter.py", '{"rollouts": ', '{"weight_decay": "--decay", "rollouts": '
    added = "parser.add_argument('--decay', type=float, default=0.01)\nargs = parser"
    done = toy_against_its_edit(tmp_path, [known_to_the_launcher], "args = parser", added)
    assert done.checks[UNCHANGED]["outcome"] == "passed", done


def test_a_project_that_only_depends_on_trl_is_compared(project):
    (project / "requirements.txt").write_text("trl==1.0.0\n")
    launch = "--launch=train.py MedianBaseline num_iterations=2", f"--select={UNCHANGED}", "--against=main"
    edit(committed(project) / "train.py", "is_correct", "is_right")
    edit(
        project / "variants.py",
        "groups - groups.median(1, keepdim=True).values",
        "-(groups.median(1, True)[0] - groups)",
    )
    assert run(project, *launch).checks[UNCHANGED]["outcome"] == "passed"
    edit(project / "requirements.txt", "1.0.0", "1.1.0")
    done = run(project, *launch)
    assert done.checks[UNCHANGED]["outcome"] == "not-covered" and "another release of trl" in done.out, done


def test_changes_of_a_language_job_are_told_in_its_terms(project):
    from tests.recordings import recordings
    from trainconform.fixtures.adapters.job import Job
    from trainconform.fixtures.comparisons.runs import difference_of_recordings

    changes = {
        "the end token is no longer trained": ("train.py", "(variants, name,", '(variants, "EndTokenMasked",'),
        "the model gives another output": ("train.py", "(variants, name,", '(variants, "PaddingAttended",'),
        "every weight is doubled": ("train.py", "(variants, name,", '(variants, "Doubled",'),
        "has other prompts": ("train.py", "What is {number}", "What's {number}"),
        "the reward function brevity gives": ("train.py", "/ 100 for", "/ 200 for"),
        "another dropout": ("train.py", "LoraConfig(r=rank,", "LoraConfig(r=rank, lora_dropout=0.3,"),
        "another max_completion_length": ("train.py", "sizes = {", 'sizes = {"max_completion_length": 99, '),
    }
    was, *edited = recordings(Job(project), "train.py GRPOTrainer lora=8", changes.values())
    assert all(step.clipped_by < 1 for step in was.exact.steps)
    for words, now in zip(changes, edited, strict=True):
        assert words in difference_of_recordings(was, now).summary
