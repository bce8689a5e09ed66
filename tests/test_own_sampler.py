"""Tests launches in which each rank samples with the model that it trains."""

import shutil

import pytest

from tests.commands import checkout_to_launch, committed, trainconform
from tests.forks import example_fixture
from tests.own_objective import edit
from tests.test_launches import launched
from tests.test_since import marked

pytest.importorskip("peft")

LOOP = "for iteration in range(args.iterations):\n"
EVALUATION = "    if args.evaluates:\n        sample(Path(f'{args.prompt_file}.test').read_text().splitlines())\n"
EVALUATES = [
    ("train.py", "args = parser", "parser.add_argument('--evaluates', type=int, default=1)\nargs = parser"),
    ("train.py", LOOP, LOOP + EVALUATION),
    ("adapter.py", "import Launcher", "import HELD_OUT, Launcher"),
    (
        "adapter.py",
        '        return {"--pro',
        '        (run.folder / "prompts.txt.test").write_text(HELD_OUT)\n        return {"--pro',
    ),
    ("adapter.py", '{"--prompt-file": ', '{"--evaluates": int(run.evaluates), "--prompt-file": '),
]
ALL_WEIGHTS_IN_TWO_STEPS = [
    ("train.py", "lora = get_peft_model(", "lora = pipeline.transformer or ("),
    ("train.py", '"--clip": 0.2', '"--clip": 1e-4'),
    ("train.py", "    for (text", "    def train(batches, rank_advantages):\n      for (text"),
    (
        "train.py",
        "    optimizer.step()\n    optimizer",
        "    for half in (slice(0, None, 2), slice(1, None, 2)):\n"
        "        train(batches[half], rank_advantages[half])\n        optimizer.step()\n        optimizer",
    ),
    ("adapter.py", '"lora_as_built": True', '"steps": 2'),
]
FAULTS = {
    "the sign of the loss": ("loss = -torch", "loss = torch", "gradient", "weigh"),
    "a divisor without the steps": ("len(batches) * args.steps", "len(batches)", "gradient", "weigh"),
    "rewards grouped as they were gathered": (".view(ranks, -1).T.reshape", ".reshape", "gradient", "oracle's"),
    "scored before it is rounded": ("log_prob(latents[-1])", "log_prob(drawn)", "on-policy", "stored latent"),
    "one seed on all ranks": ("manual_seed(rank)", "manual_seed(0)", "groups", "noise"),
    "rewarded with other prompts": (".sample, prompts)", ".sample, prompts[::-1])", "groups", "with its prompt"),
    "too little noise": ("normal.sample()", "(normal.sample() + normal.mean) / 2", "options", "--noise"),
    "the first step left out": (
        "        for step in range(args",
        "        for step in range(1, args",
        "trains-once",
        "pair",
    ),
    "sampled by the base model": (
        "    batches = [sample(",
        "    with lora.disable_adapter(): batches = [sample(",
        "weight-sync",
        "not those of the model that is trained",
    ),
}


toy = example_fixture("toy_sampler")


def test_the_example_is_conformant_on_plain_data_parallel_and_says_so(toy):
    done = trainconform("run", "--adapter", "adapter.py:Toy", "-n", "1", cwd=toy(*EVALUATES))
    assert (done.status, done.report["verdict"], len(done.ids("passed"))) == (0, "conformant", 10), done
    (launch,) = done.report["launches"]
    assert launch["overridden"]["backend"] == "DeepSpeed → plain data parallel"
    assert launch["overridden"]["processes"] == "8 → 2"


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_breaks_its_law(name, toy):
    old, new, law, words = FAULTS[name]
    (launch,), found = launched(toy(("train.py", old, new)))
    assert launch.outcome == "failed" and words in found[f"launch.{law}"].model_dump_json()


def test_a_full_fine_tune_reaches_the_upper_end_of_its_clip_range(toy):
    _, found = launched(toy(*ALL_WEIGHTS_IN_TWO_STEPS, ("train.py", "1 + args.clip", "2 + args.clip")))
    assert list(found) == ["launch.gradient"]


def test_an_end_of_the_clip_range_that_no_pair_reaches_is_unjudged(toy, monkeypatch):
    monkeypatch.setattr("trainconform.fixtures.jobs.diffusion.planning._FULL_RATE", 0.05)
    (launch,), found = launched(toy(*ALL_WEIGHTS_IN_TWO_STEPS))
    assert (launch.outcome, found) == ("passed", {})
    assert [name for name in launch.unjudged if "clip" in name] == ["the upper end of the clip range"]


def test_an_evaluation_that_raises_fails_and_the_training_is_still_judged(toy):
    raises = ("train.py", "    if args.evaluates:\n", "    if args.evaluates:\n        args.evaluation_steps\n")
    (launch,), found = launched(toy(*EVALUATES, raises))
    assert launch.outcome == "failed" and "launch.gradient" in launch.held
    assert list(found) == ["launch.runs"]
    assert "evaluation_steps" in found["launch.runs"].got


@pytest.mark.parametrize(
    ("on_nothing", "law", "warns"),
    [
        ("continue", None, None),
        ("advantages[advantages != 0].view(-1, 0)", "launch.runs", True),
        ("accelerator.wait_for_everyone() if rank else accelerator.gather(scores)", "launch.same-collectives", False),
    ],
)
def test_a_trainer_that_leaves_out_advantages_of_zero_meets_a_rollout_of_nothing_else(on_nothing, law, warns, toy):
    declared = "adapter.py", "resumes=False", "resumes=False, zero_advantages='left-out'"
    guard = f"    if not advantages.any():\n        {on_nothing}\n    rank_advantages ="
    (launch,), found = launched(toy(declared, ("train.py", "    rank_advantages =", guard)))
    assert launch.outcome == ("failed" if warns is False else "passed")
    assert {name: witness.only_warns for name, witness in found.items()} == ({law: warns} if law else {})


@pytest.mark.parametrize(("forgets", "broken"), [("history.clear()", []), ("pass", ["launch.gradient"])])
def test_a_prompt_comes_again_though_random_draws_would_not_bring_it_back(forgets, broken, toy):
    means = "torch.stack([history.setdefault(prompt, row.mean()) for prompt, row in zip(texts, groups)])[:, None]"
    edits = [
        ("adapter.py", "resumes=False", "resumes=False, prompt_order='random'"),
        ("train.py", LOOP, f"history = {{}}\n{LOOP}    {forgets}\n"),
        ("train.py", "    advantages =", "    texts = [prompt_set[number] for number in numbers]\n    advantages ="),
        ("train.py", "groups.mean(1, keepdim=True)", means),
    ]
    assert list(launched(toy(*edits))[1]) == broken


@pytest.mark.parametrize(("loss", "broken"), [("loss = -torch", []), ("loss = torch", ["launch.rewards"])])
def test_an_objective_without_an_oracle_gets_the_laws_that_need_none(loss, broken, toy):
    other = ("adapter.py", '"optimizer": "adamw"', '"algorithm": "ours"'), ("train.py", "loss = -torch", loss)
    (launch,), found = launched(toy(*other))
    assert (list(found), launch.not_covered) == (broken, ["launch.gradient"])
    assert launch.unjudged["the gradient"] == "there is no oracle for ours"


UNKNOWN = "adapter.py", '"optimizer": "adamw"', '"optimizer": "adamw", "unknown": ["--weighting"]'
WEIGHTED = "train.py", "loss.mean() /", "step * loss.mean() /"


@pytest.mark.parametrize(
    ("edit", "declared", "outcome", "words"),
    [
        (("train.py", "loss.mean() /", "1 * loss.mean() /"), "may-bear", "passed", "holds"),
        (WEIGHTED, "may-bear", "error", "meant by --weighting"),
        (WEIGHTED, "inert", "failed", "launch.gradient"),
        (
            ("train.py", "    optimizer.step()\n", "    optimizer.step()\n    [][0]\n"),
            "may-bear",
            "failed",
            "launch.runs",
        ),
    ],
    ids=["as GRPO", "a mismatch", "declared inert", "a crash"],
)
def test_a_mismatch_beside_an_unknown_option_is_not_blamed_and_does_not_pass(edit, declared, outcome, words, toy):
    policy = "adapter.py", "resumes=False", f"resumes=False, unknown={declared!r}"
    (launch,), found = launched(toy(UNKNOWN, policy, edit))
    assert (launch.outcome, bool(found)) == (outcome, outcome == "failed") and words in launch.reason, launch.reason


def test_a_failed_gradient_names_the_divisor_that_would_hold(toy):
    floor = "train.py", "(groups.std(1, keepdim=True) + 1e-6)", "groups.std(1, keepdim=True).clamp(min=0.01)"
    _, found = launched(toy(floor, ("adapter.py", "eps=1e-6", "eps=0.01")))
    assert found["launch.gradient"].would_hold == "--set advantages.eps_form=floor"


def test_an_evaluation_on_the_training_prompts_is_no_rollout(toy):
    evaluate = """
def evaluate():
    steps, args.steps = args.steps, 2
    pipeline.scheduler.set_timesteps(2, device)
    sample(prompt_set)
    args.steps = steps
    pipeline.scheduler.set_timesteps(steps, device)

evaluate()
"""
    edits = (LOOP, evaluate + LOOP), ("    optimizer.zero_grad()\n", "    optimizer.zero_grad()\n    evaluate()\n")
    (launch,), found = launched(toy(*(("train.py", *edit) for edit in edits)))
    assert (launch.outcome, found, len(launch.held)) == ("passed", {}, 10), launch


@pytest.mark.parametrize("busy", ["pass", "__import__('time').sleep(999)", "while True: rewards.spin()"])
def test_a_job_that_the_suite_must_stop_still_tells_the_lines_that_each_rank_ran(busy, toy):
    endless = ("train.py", "range(args.iterations)", "range(10**9)"), ("adapter.py", "False)", "False, ends=False)")
    # The second rank never comes back from the last step of the run, which the first rank's next sample ends.
    last_step = "    optimizer.zero_grad()\n"
    stays = f"{last_step}    accelerator.wait_for_everyone()\n"
    stays += f"    if rank and iteration == args.iterations - 1:\n        {busy}\n"
    spins = "rewards.py", "def score(", "def spin():\n    pass\n\n\ndef score("
    # A forward through DDP would wait for the second rank.
    samples_alone = "train.py", "v = model(", "v = (model if torch.is_grad_enabled() else lora)("
    folder = committed(toy(*endless, ("train.py", last_step, stays), spins, samples_alone))
    branches = "".join(f"    if rank == {rank}:\n        on_rank = {rank}\n" for rank in range(3))
    edit(folder / "train.py", ("range(10**9):\n", f"range(10**9):\n{branches}"))
    done = trainconform("run", "--adapter=adapter.py:Toy", "--select=launch.gradient", "--since=main", cwd=folder)
    assert done.ids("passed") == {"launch.gradient"}, done
    assert marked(done, ran=False) == ["on_rank = 2"]
    assert {"on_rank = 0", "on_rank = 1"} < set(marked(done, ran=True))


def test_ranks_that_seed_only_their_gpus_apart_draw_distinct_noise(toy):
    seeding = """
def set_seed():
    torch.manual_seed(0)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(rank)

set_seed()
"""
    names_cuda = "adapter.py", "    contracts =", "    assumes_cuda = True\n    contracts ="
    (launch,), found = launched(toy(("train.py", "torch.manual_seed(rank)\n", seeding), names_cuda))
    assert (launch.outcome, found) == ("passed", {}), launch.reason


def test_a_launch_needs_no_seam_of_another_contract(toy):
    detects = """    contracts = ("launch", "sde", "advantages")

    def policies_for(self, contract):
        if contract != "launch":
            from rewards import has_moved
        return super().policies_for(contract)
"""
    (launch,), found = launched(toy(("adapter.py", '    contracts = ("launch",)\n', detects)))
    assert (launch.outcome, found) == ("passed", {}), launch.reason


def test_flow_grpo_fails_with_the_sign_of_its_loss_flipped(tmp_path):
    fork = shutil.copytree(
        checkout_to_launch("flow_grpo-c1b1b1f"), tmp_path / "fork", ignore=shutil.ignore_patterns("dataset")
    )
    options = "run", "--source", ".", "--select", "launch", "--launch", "scripts/multi_node/main.sh"
    assert trainconform(*options, cwd=fork).status == 0
    script = fork / "scripts/train_sd3.py"
    script.write_text(script.read_text("utf-8").replace("loss = policy_loss", "loss = -policy_loss"), "utf-8")
    assert trainconform(*options, cwd=fork).ids("failed") == {"launch.gradient"}


def test_the_real_number_of_ranks_is_validated(toy):
    check = "assert args.prompts % ranks == 0, 'oops'\ntorch.manual_seed(rank)"
    folder = toy(("train.py", "torch.manual_seed(rank)", check))
    (divides, does_not), findings = launched(folder, "train.sh", "train.sh --prompts 36")
    assert (divides.outcome, does_not.outcome) == ("passed", "failed") and "oops" in findings["launch.runs"].got


def test_a_crash_that_only_bf16_meets_is_not_put_down_to_the_nan_reward(toy):
    gather = "    scores = accelerator.gather("
    (launch,), findings = launched(toy(("train.py", gather, f"    iteration and batches[0][1][0].numpy()\n{gather}")))
    assert launch.outcome == "failed" and "BFloat16" in findings["launch.runs"].got


def test_an_entry_point_with_its_own_sampler_can_be_the_launch(toy):
    launch = "train.py --model stabilityai/stable-diffusion-3.5-medium --prompt-file p --samples 2 --steps 3"
    (result,), _ = launched(toy(), launch)
    assert result.outcome == "passed" and "launch.gradient" in result.held, result.reason


def test_an_entry_point_is_held_to_its_real_sizes(toy):
    launch = "train.py --model stabilityai/stable-diffusion-3.5-medium --prompt-file p --samples 2 --steps"
    made = "accelerator = Accelerator("
    folder = toy(("train.py", made, f"assert args.steps < 30, 'too many steps'\n{made}"))
    (few, many), findings = launched(folder, f"{launch} 20", f"{launch} 40")
    assert (few.outcome, many.outcome) == ("passed", "failed") and "too many steps" in findings["launch.runs"].got


def test_an_entry_point_gets_several_ranks_unless_a_script_starts_it_with_plain_python(toy):
    launch = "train.py --model stabilityai/stable-diffusion-3.5-medium --prompt-file p --samples 2 --steps 3"
    gather = "    scores = accelerator.gather("
    folder = toy(("train.py", gather, f"    1 / (1 - accelerator.process_index)\n{gather}"))
    (folder / "alone.sh").write_text(f"python {launch}")
    (named, alone), findings = launched(folder, launch, "alone.sh")
    assert (named.outcome, alone.outcome) == ("failed", "passed") and "ZeroDivisionError" in findings["launch.runs"].got
