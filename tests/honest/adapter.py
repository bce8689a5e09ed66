"""Connects the honest trainers of this package to the suite: `Honest` for diffusion, and `Packed` for tokens."""

from importlib import import_module

from tests.honest import packed
from tests.honest.model import Habits
from trainconform import Adapter, Pair, Payload, policies

OTHER_POLICIES = [
    policies.Flatten(no_selection="all-steps"),
    policies.Split(layout="strided", remainder="refuse"),
    policies.Schedule(ragged="refuse"),
    policies.Guidance(rescale="always", joint_order="neg-pos", guides_above=0),
    policies.Sde(kernel="dance", constant="out"),
    policies.Packing(unreachable="refuse", cap="hard", packer="unspecified"),
    policies.Prompts(placement="scattered", min_repeats=2, loader_workers=0),
    policies.Advantages(std="population", eps=1e-6, std_scope="batch", groups="by-position"),
    policies.Ranks(count_guard=False),
]


class Honest(Adapter):
    """Declares the policies that it is built with, and its trainer follows them."""

    packages = ("tests.honest",)
    contracts = (
        *("flatten", "sigmas", "split", "schedule", "conditioning", "guidance", "sde", "gradient"),
        *("packing", "prompts", "advantages", "ranks"),
    )

    # These are imported by name, so that a subclass with other `packages` certifies an edited copy of the trainer.
    data = property(lambda self: import_module(f"{self.packages[0]}.data"))
    model = property(lambda self: import_module(f"{self.packages[0]}.model"))

    def __init__(self, declared=OTHER_POLICIES, habits=None, source=None):
        super().__init__(source)
        self.policies, self.habits = declared, habits or Habits()
        self.chosen = {contract: self.policies_for(contract)[0] for contract in self.contracts}

    def _pairs(self, rollouts):
        return self.data.flatten(rollouts, self.chosen["flatten"], self.chosen["sigmas"])

    def flatten(self, rollouts):
        def pair(rollout, step, table):
            return Pair(
                *rollout.latents[step : step + 2],
                rollout.timesteps[step].item(),
                rollout.log_probs[step].item(),
                rollout.advantage,
                rollout.reward,
                rollout.positive.embeds,
                rollout.negative and rollout.negative.embeds,
                tuple(table[step : step + 2].tolist()),
            )

        pairs = [pair(**fields) for fields in self._pairs(rollouts)]
        return Payload(pairs, rollouts[0].timesteps, rollouts[0].sigmas)

    def sigmas(self, timesteps, sigmas, num_train_timesteps):
        return timesteps, self.data.sigmas(timesteps, sigmas, num_train_timesteps, self.chosen["sigmas"])

    def split(self, payload, ranks):
        shards = self.data.split(payload.pairs, ranks, self.chosen["split"], lambda pair: pair.length)
        tables = (payload.timesteps, payload.sigmas) if self.chosen["split"].carries_schedule else (None, None)
        return [Payload(pairs, *tables) for pairs in shards]

    def schedule(self, pairs_per_step, steps, micro_batch_size):
        return self.data.schedule(pairs_per_step, steps, micro_batch_size, self.chosen["schedule"])

    def collate(self, texts):
        return self.model.collate(texts, self.habits)

    def combine(self, *arguments):
        return self.model.combine(*arguments, self.chosen["guidance"])

    def log_prob(self, step, next_latent):
        table = self.data.sigmas(step.timesteps, step.sigmas, 1000, self.chosen["sigmas"])
        rows = zip(step.latent, step.velocity, next_latent, step.steps, strict=True)
        scores = [
            self.model.log_prob(
                latent, velocity, following, table, index, step.noise_level, self.chosen["sde"], self.habits
            )
            for latent, velocity, following, index in rows
        ]
        return next_latent.new_tensor([score.item() for score in scores])

    def dispatch(self, rollouts, ranks):
        units = self.data.units(self._pairs(rollouts), self.chosen["gradient"])
        return self.data.split(units, ranks, self.chosen["split"], lambda unit: unit[0]["rollout"].positive.length)

    def train(self, job, shard):
        if job.rollout == 0:
            job.kept["actor"] = self.model.Actor(self.chosen, self.habits)
        job.kept["actor"].train(job, shard)

    def fully_shard(self, module, mesh, forward_dtype):
        return self.model.shard(module, mesh)

    def pack(self, case):
        return self.data.pack(case, self.chosen["packing"])

    def pack_rank(self, case, lengths):
        return self.data.pack_rank(case, lengths, self.chosen["packing"])

    def sampler(self, case, rank):
        return self.data.PassSampler(case, rank, self.chosen["prompts"])

    def advantages(self, rewards, groups, group_size):
        return self.data.advantages(rewards, groups, group_size, self.chosen["advantages"])


class Packed(Adapter):
    """Trains with the choices in `does`, and declares those in `declares`, so that a test can make them differ."""

    contracts = ("tokens",)
    packages = ("tests.honest",)

    def __init__(self, does, declares=None):
        self.does, self.policies = policies.Tokens(**does), [policies.Tokens(**(declares or does))]

    def train_tokens(self, job, completions):
        packed.train(job, completions, self.does)
