"""Tells the suite how the toy trainer beside this file is launched."""

from trainconform import Adapter, policies
from trainconform.launches import Launcher, planned_rewards


class ToyLauncher(Launcher):
    entry_points = ("train.py",)
    scripts = ("*.sh",)
    inert = ("--prompt-file",)
    libraries = ("accelerate", "peft", "transformers")
    samples_itself = True

    def __init__(self, adapter):
        self.adapter = adapter
        self.options = {"rollouts": "--iterations", "prompts": "--prompts", "group_size": "--samples"}
        self.options |= {"denoising_steps": "--steps", "noise_level": "--noise", "height": "--size"}
        self.options |= {"micro_batch_size": "--batch", "learning_rate": "--lr", "clip_range": "--clip"}

    def settings(self, given, processes):
        precision = given["--precision"].replace("no", "fp32")
        return {"checkpoint": given["--model"], "precision": precision, "optimizer": "adamw", "lora_as_built": True}

    def arguments(self, run):
        (run.folder / "prompts.txt").write_text("\n".join(run.prompts))
        return {"--prompt-file": run.folder / "prompts.txt", "--precision": run.recipe.precision.replace("fp32", "no")}

    def prepare(self, folder):
        import rewards

        self.adapter.patch(rewards, "score", planned_rewards, why="the rewards are planned")


class Toy(Adapter):
    name = "toy-sampler"
    contracts = ("launch",)
    policies = (policies.Launch(resumes=False), policies.Advantages(eps=1e-6))

    def launcher(self):
        return ToyLauncher(self)
