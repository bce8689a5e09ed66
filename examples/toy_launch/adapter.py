"""Tells the suite how the toy trainer beside this file is launched."""

from trainconform import Adapter, policies
from trainconform.launches import Engine, Launcher, Request


class Client(Engine):
    """In place of the trainer's own client."""

    push = Engine.load

    def generate(self, prompt, seeds, steps, noise):
        samples = self.sample(Request(prompt=prompt, seeds=seeds, denoising_steps=steps, noise_level=noise))
        return [vars(sample) | {"text": sample.positive.embeds, "pooled": sample.positive.pooled} for sample in samples]


class ToyLauncher(Launcher):
    entry_points = ("train.py",)
    scripts = ("*.sh",)
    inert = ("--log-dir", "--prompt-file")

    def __init__(self, adapter):
        self.adapter = adapter
        self.options = {"rollouts": "--iterations", "prompts": "--prompts", "group_size": "--samples"}
        self.options |= {"denoising_steps": "--steps", "noise_level": "--noise"}
        self.options |= {"learning_rate": "--lr", "clip_range": "--clip"}

    def settings(self, given, processes):
        return {"checkpoint": given["--model"], "optimizer": "adamw"}

    def arguments(self, run):
        (run.folder / "prompts.txt").write_text("\n".join(run.prompts))
        return {"--prompt-file": run.folder / "prompts.txt"}

    def prepare(self, folder):
        import serving

        self.adapter.patch(serving, "Client", Client, why="the server is the suite's engine")


class Toy(Adapter):
    name = "toy"
    contracts = ("launch",)
    policies = (policies.Launch(resumes=False), policies.Advantages(eps=1e-6))

    def launcher(self):
        return ToyLauncher(self)
