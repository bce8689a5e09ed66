"""Tests users' TRL scripts and configs by running them whole on the real TRL."""

import shutil

import pytest

from tests.commands import ROOT, committed, git, trainconform
from tests.test_language_model_adapters import GRPO, edited, installed

CONFIG = """
output_dir: out
loss_type: dr_grpo
beta: 0.04
epsilon_high: 0.28
num_generations: 8
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
steps_per_generation: 8
scale_rewards: none
learning_rate: 1.0e-6
"""

MISTAKES = {
    "EndTokenMasked": ("launch.same-tokens", "the end token gets no gradient"),
    "PaddingAttended": ("launch.on-policy", "the prompt's padding is attended to"),
    "AdvantagesRolled": ("launch.rewards", "than its group is pushed"),
    "MaxForMin num_iterations=2": ("launch.gradient", "as when max stands for min"),
    "MeanByMicroBatch": ("launch.gradient", "a mean over the tokens of each micro-batch"),
}


@pytest.fixture
def project(tmp_path):
    installed("trl")
    from tests.trl_jobs import lay_out

    return lay_out(tmp_path / "project")


def run(project, *named, more=()):
    options = [f"--launch={launch}" for launch in named]
    done = trainconform("run", "--source", project, "--timeout=400", *options, *more, cwd=project.parent)
    return done, done.report["launches"]


def changed(project, name, old, new):
    text = (project / "train.py").read_text(encoding="utf-8")
    assert old in text
    (project / name).write_text(text.replace(old, new), encoding="utf-8")
    return name


def files_in(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*")}


def test_the_example_passes_with_no_settings_and_is_left_as_it_was(tmp_path):
    installed("trl")
    project = shutil.copytree(ROOT / "examples/trl_script", tmp_path / "project")
    before = files_in(project)
    done, (launch,) = run(project, "train.py")
    assert (done.status, done.report["verdict"]) == (0, "conformant"), done
    assert launch["part"] is None and not launch["not_covered"] and len(launch["held"]) == 15
    assert launch["objective"] == (
        "The loss is a mean over the tokens of the rollout; an advantage is the reward less the group's mean, over the "
        "group's standard deviation; each token's ratio is clipped below 0.8 and above 1.2; a KL term (k3 times the "
        "ratio) weighs 0.04."
    )
    assert launch["objective"] in done.out and launch["overridden"]["max_completion_length"] == "512 → 12"
    assert files_in(project) == before
    page = (done.folder / "report.html").read_text(encoding="utf-8")
    assert "What is" in page and "&lt;|im_end|&gt;" in page and "The weight of each token" in page


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_one_finding_in_the_users_terms(mistake, project):
    law, words = MISTAKES[mistake]
    done, _ = run(project, f"train.py {mistake}")
    (finding,) = (line for line in done.out.splitlines() if line.startswith("FAILED"))
    assert done.status == 1 and law in finding and words in finding, done
    assert "(variants.py:" in done.out


def test_a_clip_on_the_wrong_side_fails_without_an_oracle(project):
    done, _ = run(project, "train.py MaxForMin num_iterations=2 off_policy_mask_threshold=100")
    assert done.ids("failed") == {"launch.gradient"} and "as when max stands for min" in done.out


def test_the_line_that_made_the_loss_is_named_and_the_case_replays(project):
    done, _ = run(project, "train.py OwnLoss")
    lines = (project / "variants.py").read_text(encoding="utf-8").splitlines()
    where = done.checks["launch.gradient"]["failure"]["where"]
    assert where["file"] == "variants.py" and ".sum() / mask.numel()" in lines[where["line"] - 1]
    assert trainconform("replay", done.folder / "cases/launch.gradient.json", cwd=project.parent).status == 1
    # It divides by the padded size of a micro-batch, which needs no formula to be seen.
    assert "launch.layout" in done.ids("failed")
    declarations = ["--set", "launch.unknown=own-objective", "--set", "launch.layout=dependent"]
    declared, (launch,) = run(project, "train.py OwnLoss", more=declarations)
    assert (declared.status, declared.report["verdict"]) == (0, "partial")
    assert launch["not_covered"] == ["launch.gradient"]


def test_lawful_jobs_pass(project):
    said = {
        "MedianBaseline": "the group's lower median",
        "ShowsSamples": "nothing is clipped",
        "RLOOTrainer num_iterations=2": "the mean of the group's others; the product of a sample's ratios is clipped",
        "RLOOTrainer normalize_advantages=true": "whitened over the rollout",
        "GRPOTrainer repeats=3 loss_type=dr_grpo scale_rewards=none": "its tokens divided by 12",
        "GRPOTrainer loss_type=sapo num_iterations=2": "by no ratio or hard clip that the suite knows",
        "GRPOTrainer lora=8 beta=0.04 fp16=true": "weighs 0.04",
        "GRPOTrainer tools=true model=none/such lora=8": "nothing is clipped",
        "GRPOTrainer model=./gemma images=true lora=8": "nothing is clipped",
        "GRPOTrainer model=./experts lora=8 eval_strategy=steps": "nothing is clipped",
        "GRPOTrainer model=./two_ends mask_truncated_completions=true steps_per_generation=8": "are left out",
    }
    done, launches = run(project, *(f"train.py {arguments}" for arguments in said))
    assert done.status == 0, done
    for launch, words in zip(launches, said.values(), strict=True):
        assert launch["outcome"] == "passed" and words in launch["objective"], launch
        assert launch["not_covered"] == ["launch.gradient"] * ("sapo" in launch["name"])
        assert "tools" not in launch["unjudged"]


def test_a_masked_row_counts_once_however_a_micro_batch_is_forwarded(project):
    # TRL cuts the completions off a micro-batch whose samples are all masked, and still divides by its rows.
    masking = "loss_type=grpo mask_truncated_completions=true steps_per_generation=8"
    trainers = "RowByRow", "ForwardsTwice", "SparesMaskedBatches", "DummyForward"
    done, launches = run(project, *(f"train.py {trainer} {masking}" for trainer in trainers))
    assert done.status == 0, done
    assert [(launch["outcome"], launch["not_covered"]) for launch in launches] == [("passed", [])] * len(trainers)


def test_each_trace_law_rejects_a_fault_without_knowing_the_loss(project):
    breaks = {
        "PromptCut": "launch.prompt",
        "SameSeed": "launch.groups",
        "OtherTemperature": "launch.options",
        "ColumnsReversed": "launch.rewards",
        "EncodedAgain": "launch.same-tokens",
        "ToolOutputTrained tools=true model=none/such": "launch.same-tokens",
        "ImagesDropped model=./gemma images=true lora=8": "launch.on-policy",
        "ReferenceFollows beta=0.04": "launch.reference",
        "GradientCleared": "launch.update",
        "SamplesWithoutAdapter lora=8": "launch.weight-sync",
        "OptimizerForgotten": "launch.resume",
        "OneRankWaits": "launch.same-collectives",
    }
    _, launches = run(project, *(f"train.py {arguments} loss_type=sapo" for arguments in breaks))
    for launch, law in zip(launches, breaks.values(), strict=True):
        assert launch["outcome"] == "failed" and law in launch["reason"], launch["name"]


def test_jobs_on_vllm_pass_with_their_correction_judged(project):
    said = {
        "vllm_enable_sleep_mode=true lora=8 beta=0.04 num_iterations=2": "each sequence is weighted",
        "vllm_mode=server vllm_importance_sampling_mode=token_truncate top_k=20": "each token is weighted",
    }
    done, launches = run(project, *(f"train.py GRPOTrainer use_vllm=true {arguments}" for arguments in said))
    assert done.status == 0, done
    for launch, words in zip(launches, said.values(), strict=True):
        assert "launch.gradient" in launch["held"] and words in launch["objective"], launch
        # A bound that no weight reaches would be listed as unjudged.
        assert not any(name.startswith("vllm_") for name in (*launch["unjudged"], *launch["overridden"]))


def test_each_fault_around_vllm_breaks_one_law(project):
    breaks = {
        "NeverSyncs": "launch.weight-sync",
        "SyncsNoHead": "launch.weight-sync",
        "WeightsUnbounded": "launch.gradient",
        "GRPOTrainer model=./gemma images=true lora=8": "launch.prompt",
    }
    done, launches = run(project, *(f"train.py {arguments} use_vllm=true" for arguments in breaks))
    assert [launch["reason"] for launch in launches] == [f"it breaks {law}" for law in breaks.values()], done
    assert "and should weigh 0." in done.out and "images a second time" in done.out


def test_a_job_that_trains_in_sessions_must_keep_its_reference(project):
    text = (project / "train.py").read_text(encoding="utf-8")
    head, _, building = text.removesuffix(".train()\n").partition("(getattr(variants")
    session = """
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint
class Stop(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        control.should_training_stop = True
first, done, extras["callbacks"] = model, 0, [Stop()]
while done < config.max_steps:
    last = get_last_checkpoint(config.output_dir) if done else None
    model = {}
    trainer = (getattr(variants{}
    trainer.train(resume_from_checkpoint=last)
    done = trainer.state.global_step
"""
    for name, model in [("right.py", "first"), ("wrong.py", "last or first")]:
        (project / name).write_text(head + session.format(model, building), encoding="utf-8")
    _, (right, wrong) = run(project, *(f"{name}.py GRPOTrainer beta=0.1 max_steps=90" for name in ("right", "wrong")))
    assert right["outcome"] == "passed" and "launch.reference" in wrong["reason"]


def test_bad_input_names_the_line_to_add_and_that_line_mends_it(project):
    rows = "Dataset.from_list([row(number) for number in range(40) for _ in range(repeats)])"
    load = "__import__('datasets').load_dataset('ours/private', split='train')"
    mapped = (
        ".map(lambda row: {'prompt': row['messages'] + [{'role': 'user', 'content': row['problem']}], 'answer': ''})"
    )
    reward = "def brevity(completions, **kwargs):\n"
    token = "assert '<start_of_image>' in AutoProcessor.from_pretrained(model).chat_template\n"
    names = {
        changed(project, "data.py", rows, load + mapped): 'job.data."ours/private" = "rows.jsonl"',
        changed(project, "model.py", "extras = {", token + "extras = {"): 'job.checkpoint."none/such" = "FOLDER"',
        changed(
            project, "server.py", reward, f"{reward}    raise ConnectionRefusedError\n"
        ): 'job.skip-rewards = ["brevity"]',
        changed(project, "idle.py", ").train()", ")"): 'launches = ["FILE ARGS"]',
    }
    named = [f"{name} GRPOTrainer model={'none/such' if name == 'model.py' else './model'}" for name in names]
    done, launches = run(project, *named)
    assert done.status == 3
    for launch, line in zip(launches, names.values(), strict=True):
        assert launch["outcome"] == "error" and line in launch["reason"] and line in done.out
    lines = "\n".join(list(names.values())[:3]).replace("rows.jsonl", "problems.jsonl").replace("FOLDER", "gemma")
    (project / "trainconform.toml").write_text(lines)
    done, launches = run(project, named[0], f"{named[1]} lora=8", named[2])
    assert [launch["outcome"] for launch in launches] == ["passed"] * 3, done
    (project / "rows.csv").write_text("problem;messages\nWhat is 1?;none\n")
    (project / "trainconform.toml").write_text('job.data = "rows.csv"')
    done, (launch,) = run(project, named[0])
    assert done.status == 3 and "whose columns are ['problem;messages']" in launch["reason"]


def test_init_and_ci_guard_a_project_with_no_adapter(project):
    committed(project)
    assert trainconform("init", cwd=project).status == 0 and not (project / "conformance_adapter.py").exists()
    settings = project / "trainconform.toml"
    settings.write_text(settings.read_text().replace('"train.py",', '"train.py GRPOTrainer",'))
    assert trainconform("ci", "github", "--install", "./ours", cwd=project).status == 0
    workflow = (project / ".github/workflows/conformance.yml").read_text()
    assert "./ours[trl]" in workflow and "trl==" in workflow and "stage-a-cpu" not in workflow
    git(project, "add .", "commit -qm guard")
    changed(project, "train.py", "first + second", "second + first")
    changed(project, "train.py", "/ 100", "/ 50")
    done = trainconform("run", "--source=.", "--stage=stage-b-cpu", "--since=HEAD", "--timeout=400", cwd=project)
    assert done.status == 0 and [launch["outcome"] for launch in done.report["launches"]] == ["passed"], done
    (file,) = done.report["since"]["files"]
    ran = [line["ran"] for hunk in file["hunks"] for line in hunk if line["sign"] == "+"]
    assert ran == [True, False], "the reward ran, and the tool did not"


def configs(folder, *named, source=None):
    installed("trl")
    (folder / "job.yaml").write_text(CONFIG)
    options = [f"--launch={launch}" for launch in named] + ([f"--source={source}"] if source else [])
    done = trainconform("run", "--adapter=trl", "--select=launch", "-n1", "--timeout=400", *options, cwd=folder)
    return done, done.report["launches"]


def test_yaml_configs_run_whole(tmp_path):
    _, (*judged, typo) = configs(
        tmp_path,
        "job.yaml",
        "job.yaml --loss_type bnpo --use_vllm --delta 4 --entropy_coef 0.1 --scale_rewards batch",
        "job.yaml --loss_type cispo --epsilon_high 1.2 --num_iterations 3 --mask_truncated_completions",
        "job.yaml --beta x",
    )
    assert [(launch["outcome"], launch["part"], launch["not_covered"]) for launch in judged] == [
        ("passed", None, [])
    ] * 3
    assert "entropy bonus" in judged[1]["objective"] and "the sampler's error" in judged[1]["objective"]
    assert typo["outcome"] == "failed" and "invalid float value" in typo["reason"]


def test_trl_validates_a_config_at_its_real_sizes(tmp_path):
    sizes = "num_generations: {}\nper_device_train_batch_size: 4\ngradient_accumulation_steps: {}\n"
    texts = {"seven": sizes.format(7, 4), "typo": "beta: 0\nepsilon_hgih: 0.28\n", "open": sizes.format(8, 1)}
    texts["said"] = texts["open"] + "num_processes: 8\n"
    for name, text in texts.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    _, (seven, typo, left_open, said) = configs(tmp_path, *(f"{name}.yaml" for name in texts))
    assert seven["outcome"] == "failed" and "grpo_config.py" in seven["reason"] and "(7)" in seven["reason"]
    assert typo["outcome"] == "failed" and "typo.yaml:2" in typo["reason"] and "'epsilon_high'" in typo["reason"]
    assert left_open["outcome"] == "error" and "num_processes" in left_open["reason"]
    assert said["outcome"] == "passed"


def test_a_bad_import_in_a_function_of_the_entry_point_fails_the_launch(tmp_path):
    source = edited(
        "trl", tmp_path / "fork", "scripts/grpo.py", "    from trl.rewards import", "    from trl.rewrds import"
    )
    done, (launch,) = configs(tmp_path, "job.yaml", source=source)
    assert done.status == 1 and "trl/scripts/grpo.py" in launch["reason"] and "rewrds" in launch["reason"]


def test_an_option_that_does_not_reach_a_forks_loss_fails(tmp_path):
    source = edited("trl", tmp_path / "fork", GRPO, "1 + self.epsilon_high)", "1 + self.epsilon_low)")
    done, _ = configs(tmp_path, "job.yaml", source=source)
    assert (done.status, done.ids("failed")) == (1, {"launch.gradient"})
