"""Tests what a fork may move or add without an adapter of its own, and resuming from its checkpoints."""

import shutil

import pytest

from tests.commands import checkout_to_launch, trainconform
from tests.forks import example_fixture
from tests.test_launches import launched
from tests.test_own_sampler import LOOP, UNKNOWN
from trainconform.fixtures.jobs.documented import documented_commands

pytest.importorskip("peft")

OPTIONS = "--model stabilityai/stable-diffusion-3.5-medium --prompt-file p --samples 2 --steps 3"
STEP = "    optimizer.step()\n"
ANOTHER_NETWORK = [
    (
        "train.py",
        "model, optimizer =",
        "model, prior = lora.requires_grad_(False), torch.nn.Linear(1, 1)\nprior, optimizer =",
    ),
    ("train.py", "(lora, torch.optim.AdamW(lora.", "(prior, torch.optim.AdamW(prior."),
    ("train.py", "loss.mean() /", "prior(latents[0].float().view(-1, 1)).square().mean() /"),
]


toy = example_fixture("toy_sampler")


def with_settings(folder, lines, *options):
    (folder / "trainconform.toml").write_text(f'adapter = "adapter.py:Toy"\nsource = "."\n{lines}')
    return trainconform("run", "--select", "launch.runs,launch.gradient", "-n", "1", *options, cwd=folder)


def test_any_python_file_can_be_the_entry_point(toy):
    folder = toy()
    (folder / "train.py").rename(folder / "mine.py")
    (folder / "train.sh").write_text(f"torchrun --nproc-per-node 2 mine.py {OPTIONS}")
    launches, _ = launched(
        folder, "train.sh", f"mine.py {OPTIONS}", f"A=1 torchrun --nproc-per-node 2 mine.py {OPTIONS}"
    )
    assert ["launch.gradient" in launch.held for launch in launches] == [True] * 3, launches


def test_a_moved_reward_function_is_one_line_and_its_libraries_are_not_needed(toy):
    prepares = "adapter.py", "def prepare(", "def once_prepared("
    folder = toy(prepares, ("train.py", "import rewards", "from judges import scorer as rewards"))
    (folder / "judges").mkdir()
    (folder / "judges/scorer.py").write_text("import not_installed\nscore = not_installed.score")
    done = with_settings(folder, 'job.rewards = ["judges/scorer.py:score"]')
    assert done.ids("passed") == {"launch.runs", "launch.gradient"}, done
    done = with_settings(folder, 'job.rewards = ["judges/scorer.py:scroe"]')
    assert done.status == 3 and "no reward function judges/scorer.py:scroe" in done.out, done


@pytest.mark.parametrize("before", [LOOP + "    numbers", "    scores = accelerator"], ids=["before", "after"])
def test_samples_that_are_never_trained_on_are_an_evaluation(before, toy):
    last_line = before.rpartition("\n")[2]
    evaluation = before.replace(last_line, f"    sample(prompt_set[:3])\n{last_line}")
    (launch,), found = launched(toy(("train.py", before, evaluation)))
    assert (launch.outcome, found) == ("passed", {}) and "launch.gradient" in launch.held, launch.reason


def test_an_evaluation_hides_no_samples_that_are_dropped(toy):
    edits = (LOOP, f"{LOOP}    sample(prompt_set[:3])\n"), ("rank_advantages, strict=True", "rank_advantages[1:]")
    (launch,), _ = launched(toy(*(("train.py", *edit) for edit in edits)))
    assert launch.outcome == "failed"


def test_a_known_script_that_trains_another_network_gets_no_verdict(toy):
    (launch,), found = launched(toy(*ANOTHER_NETWORK))
    assert (launch.outcome, found) == ("error", {}) and "trains another network" in launch.reason


def test_a_forks_own_script_may_train_another_network(toy):
    (launch,), found = launched(toy(*ANOTHER_NETWORK, UNKNOWN))
    assert (launch.outcome, found) == ("passed", {}) and "launch.update" in launch.held, launch.reason
    assert "launch.gradient" in launch.not_covered


def test_the_ranks_must_agree_on_the_gradient_of_another_network(toy):
    unreduced = "train.py", "prior(latents", "prior.module(latents"
    (launch,), _ = launched(toy(*ANOTHER_NETWORK, UNKNOWN, unreduced))
    assert launch.outcome == "error" and "different gradients" in launch.reason


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ((STEP, ""), "never takes an optimizer step"),
        (("pipeline.vae.decode(latents[-1].float()).sample", "[torch.ones(3, 8, 8)] * len(prompts)"), "never draws"),
    ],
)
def test_a_job_that_is_no_rl_is_named_as_such(edit, words, toy):
    (launch,), found = launched(toy(UNKNOWN, ("train.py", *edit), ("train.sh", " --use_deepspeed", "")), "train.sh")
    assert (launch.outcome, found) == ("error", {}) and words in launch.reason and "no RL job" in launch.reason


SAVES = """    if args.folder and iteration == 1 and not rank:
        args.folder.mkdir(exist_ok=True)
        torch.save([lora.state_dict(), optimizer.state_dict()], args.folder / "state")
"""
LOADS = """if args.resume:
    weights, state = torch.load(args.folder / "state")
    lora.load_state_dict(weights)
    optimizer.load_state_dict(state)
for iteration in range(2 * args.resume, args.iterations):
"""
RESUMES = [
    ("train.py", "args = parser", "parser.add_argument('--folder', type=Path)\nargs = parser"),
    ("train.py", "args = parser", "parser.add_argument('--resume', type=int, default=0)\nargs = parser"),
    ("train.py", LOOP, LOADS),
    ("train.py", STEP, STEP + SAVES),
    (
        "adapter.py",
        '{"--prompt-file": ',
        '{"--folder": run.checkpoints, "--resume": int(run.resumes), "--prompt-file": ',
    ),
]
WHOLE, WEIGHTS = (("adapter.py", "resumes=False", f"resumes={value!r}") for value in (True, "weights"))
FROM_THE_START = "train.py", "range(2 * args.resume,", "range(0,"


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ([WHOLE], None),
        ([WHOLE, ("train.py", "    optimizer.load_state_dict(state)\n", "")], "optimizer's state"),
        ([WHOLE, ("train.py", "    lora.load_state_dict(weights)\n", "")], "other weights"),
        ([WHOLE, FROM_THE_START], "other prompts"),
        ([WEIGHTS, FROM_THE_START], None),
        ([WEIGHTS, FROM_THE_START, ("train.py", "load_state_dict(weights)", "eval()")], "untrained weights"),
    ],
    ids=["whole", "no optimizer", "no weights", "no place", "weights alone", "weights not loaded"],
)
def test_a_trainer_that_samples_by_itself_resumes(edits, words, toy):
    (launch,), found = launched(toy(*RESUMES, *edits))
    if words:
        assert list(found) == ["launch.resume"] and words in found["launch.resume"].model_dump_json()
    else:
        assert not found and "launch.resume" in launch.held, launch.reason


README = """Train it:
```bash
$ NCCL_P2P_DISABLE=1 accelerate launch --num_processes=2 \\
    train.py --steps 3  # on two GPUs
python train.py --steps 4
python other.py --model <MODEL>
python secret.py --api-key sk-0123456789abcdef0123456789
python demo.py
```
python isn't the only way.
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_the_first_ready_command_for_each_trainer_is_found_in_a_readme(encoding, line_end, tmp_path):
    (tmp_path / "README.md").write_text(README, encoding, newline=line_end)
    commands = documented_commands(tmp_path, lambda file: file.name != "demo.py")
    assert list(commands.values()) == ["NCCL_P2P_DISABLE=1 accelerate launch --num_processes=2 train.py --steps 3"]


def test_init_offers_a_readmes_command_and_does_not_name_it(tmp_path):
    (tmp_path / "train.py").write_text("GRPOConfig().train()")
    (tmp_path / "README.md").write_text(README)
    done, settings = trainconform("init", cwd=tmp_path), (tmp_path / "trainconform.toml").read_text()
    assert "A document gives this launch" in done.out and '\n#     "NCCL_P2P_DISABLE=1 accelerate' in settings


def test_a_prior_over_the_noise_is_judged_as_far_as_it_can_be(tmp_path):
    launch = "scripts/train_prior_policy.py --config config/prior_policy.py:pickscore_sd3_policy_1gpu"
    options = "--source", checkout_to_launch("flow_grpo-c419168"), "--select", "launch", "--launch", launch
    done = trainconform("run", *options, cwd=tmp_path)
    assert done.status == 0 and {"launch.groups", "launch.update"} < done.ids("passed"), done


def test_a_crash_behind_a_moved_reward_function_is_reported_at_its_line(tmp_path):
    options = "--select", "launch", "--launch", "scripts/single_node/main_sd3.sh"
    done = trainconform("run", "--source", checkout_to_launch("flow_grpo_custom-b0be042"), *options, cwd=tmp_path)
    assert done.ids("failed") == {"launch.runs"} and "scripts/train_sd3.py:582" in done.out, done


def test_flow_grpo_fails_if_it_saves_its_lora_switched_to_zeros(tmp_path):
    fork = shutil.copytree(checkout_to_launch("flow_grpo-a482878"), tmp_path / "fork")
    script, saving = fork / "scripts/train_sd3.py", ".save_pretrained(save_root_lora)"
    zeros = (
        ".save_pretrained(save_root_lora, state_dict={k: 0 * v for k, v in transformer.module.state_dict().items()})"
    )
    script.write_text(script.read_text("utf-8").replace(saving, zeros), "utf-8")
    options = "--select", "launch.resume", "--launch", "scripts/multi_node/sd3/main.sh"
    assert trainconform("run", "--source", fork, *options, cwd=tmp_path).ids("failed") == {"launch.resume"}


OTHER_LOSS = "adapter.py", '"optimizer": "adamw"', '"optimizer": "adamw", "algorithm": "ours"'
ADVANTAGES = "rank_advantages = advantages.flatten()"


def test_a_loss_that_pulls_towards_every_sample_is_not_said_to_follow_its_rewards(toy):
    (launch,), found = launched(
        toy(OTHER_LOSS, ("train.py", ADVANTAGES, "rank_advantages = (-advantages).exp().flatten()"))
    )
    assert not found and "launch.rewards" in launch.not_covered


def test_rows_of_an_earlier_rollout_are_not_said_to_be_trained_once(toy):
    stale = (
        "train.py",
        "    rank_advantages =",
        "    batches = first = first if iteration else batches\n    rank_advantages =",
    )
    (launch,), _ = launched(toy(OTHER_LOSS, stale))
    assert "launch.trains-once" in launch.not_covered


def test_a_crash_that_only_the_long_run_reaches_fails(toy):
    has_an_ema = "adapter.py", '"optimizer": "adamw"', '"optimizer": "adamw", "ema_steps": 4'
    _, found = launched(toy(has_an_ema, ("train.py", STEP, f"{STEP}    1 / (iteration - 3)\n")))
    assert "long run" in found["launch.runs"].summary


def test_a_resume_must_keep_its_place_in_the_schedule(toy):
    rate = "optimizer.param_groups[0]['lr'] = args.lr / (1 + iteration - 2 * args.resume)"
    decays = "train.py", "    rank_advantages =", f"    {rate}\n    rank_advantages ="
    varies = "adapter.py", '"optimizer": "adamw"', '"optimizer": "adamw", "learning_rate_is_constant": False'
    _, found = launched(toy(*RESUMES, WHOLE, decays, varies))
    assert list(found) == ["launch.resume"] and "schedule" in found["launch.resume"].summary


def test_a_reward_file_beside_the_entry_point_is_replaced_under_the_name_that_the_job_uses(toy):
    folder = toy(("adapter.py", "def prepare(", "def once_prepared("), ("train.sh", " train.py", " scripts/train.py"))
    (folder / "scripts").mkdir()
    for name in ("train.py", "rewards.py"):
        (folder / name).rename(folder / "scripts" / name)
    done = with_settings(folder, 'job.rewards = ["scripts/rewards.py:score"]', "--launch", "train.sh")
    assert done.ids("passed") == {"launch.runs", "launch.gradient"}, done
