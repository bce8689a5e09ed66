"""Tests where two recordings of a job are found to differ, and how the difference is worded."""

from tests.forks import edited_example
from tests.recordings import recordings
from trainconform.fixtures.comparisons.runs import difference_of_recordings
from trainconform.fixtures.hosting.scripts import import_file

STEP, SYNC = "    optimizer.step()\n", "    server.push("
DIVISOR = "(args.prompts * args.samples * args.steps)"
SCALED_AFTERWARDS = (
    "    for weight in model.parameters():\n        weight.grad = None if weight.grad is None else weight.grad * 2\n"
)
IN_TWO_GROUPS = "[{'params': [*model.parameters()][1:]}, {'params': next(model.parameters()), 'eps': 2e-8}]"
REFACTORINGS = [
    ("train.py", "for step in range(args.steps):", "for step in reversed(range(args.steps)):"),
    ("train.py", "for n in numbers]", "for n in reversed(numbers)]"),
    ("train.py", "                ratio = ", "                if not advantage: continue\n                ratio = "),
    ("train.py", f"{DIVISOR}).backward()\n", f"{DIVISOR} / 2).backward()\n{SCALED_AFTERWARDS}"),
    ("train.sh", "logs/", "other/"),
]
CHANGES = {
    "another --lr": ("train.sh", "--lr 1e-5", "--lr 2e-5"),
    "another --prompts": ("train.sh", "--prompts 32", "--prompts 64"),
    "rollout 0 has other prompts": ("train.py", "n % len(prompts)", "(n + 2) % len(prompts)"),
    "asked for another noise_level": ("train.py", "args.steps, args.noise) for", "args.steps, args.noise / 2) for"),
    "rollout 1 is drawn from other weights": ("train.py", SYNC, f"    if not iteration: {SYNC.lstrip()}"),
    "starts from other noise": ("train.py", "list(seeds[n])", "[seed + 1 for seed in seeds[n]]"),
    "other weights of the model": ("train.py", "optimizer = ", "model.proj_out.requires_grad_(False)\noptimizer = "),
    "is no longer trained": ("train.py", "in range(args.steps):", "in range(1, args.steps):"),
    "every weight is multiplied by 1.01, in step 1": ("train.py", "(loss / ", "(loss * (1.01 if iteration else 1) / "),
    "the weight of denoising step 1": ("train.py", "(loss / ", "(loss * (1 + step / 100) / "),
    "gets almost no gradient any more": ("train.py", "(loss / ", "(loss * (1e-5 if step else 1) / "),
    "is doubled on its way": ("train.py", STEP, SCALED_AFTERWARDS + STEP),
    "clipped otherwise": ("train.py", STEP, "    torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-4)\n" + STEP),
    "the rate of step 2 differs": ("train.py", STEP, STEP + "    optimizer.param_groups[0]['lr'] /= 1 + iteration\n"),
    "another weight_decay": ("train.py", "lr=args.lr)", "lr=args.lr, weight_decay=0.02)"),
    "another eps": ("train.py", "AdamW(model.parameters(),", f"AdamW({IN_TWO_GROUPS},"),
    "step 1 makes another update": ("train.py", STEP, STEP + "    optimizer.state.clear()\n"),
    "another number of steps": ("train.py", STEP, STEP + STEP),
    "the job ends otherwise": ("train.py", STEP, STEP + "    assert iteration < 1\n"),
}  # fmt: skip


def test_refactorings_part_nowhere_and_each_change_at_its_first_event(tmp_path):
    folder = edited_example("toy_launch", tmp_path / "toy")
    adapter = import_file(folder / "adapter.py").Toy(folder)
    was, *edited = recordings(adapter, "train.sh", [*REFACTORINGS, *CHANGES.values()])
    partings = [difference_of_recordings(was, now) for now in edited]
    assert partings[: len(REFACTORINGS)] == [None] * len(REFACTORINGS)
    for words, difference in zip(CHANGES, partings[len(REFACTORINGS) :], strict=True):
        assert difference and words in difference.summary, (words, difference)


def test_a_clip_by_hand_hides_no_factor(tmp_path):
    by_hand = """    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    torch._foreach_div_(gradients, 100 * torch.nn.utils.get_total_norm(gradients).item())
"""
    folder = edited_example("toy_launch", tmp_path / "toy", ("train.py", STEP, by_hand + STEP))
    adapter = import_file(folder / "adapter.py").Toy(folder)
    was, now = recordings(adapter, "train.sh", [("train.py", "(loss / ", "(2 * loss / ")])
    assert difference_of_recordings(was, now).summary == "every weight is doubled, in step 0"
