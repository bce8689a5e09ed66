from tests.honest import data, model, packed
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

    def __init__(self, declared=OTHER_POLICIES, habits=None):
        self.policies, self.habits = declared, habits or model.Habits()
        self.chosen = {contract: self.policies_for(contract)[0] for contract in self.contracts}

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

        pairs = [pair(**own) for own in data.flatten(rollouts, self.chosen["flatten"])]
        return Payload(pairs, rollouts[0].timesteps, rollouts[0].sigmas)

    def sigmas(self, timesteps, sigmas, num_train_timesteps):
        return timesteps, data.sigmas(timesteps, sigmas, num_train_timesteps)

    def split(self, payload, ranks):
        shards = data.split(payload.pairs, ranks, self.chosen["split"])
        return [Payload(pairs, payload.timesteps, payload.sigmas) for pairs in shards]

    def schedule(self, pairs_per_step, steps, micro_batch_size):
        return data.schedule(pairs_per_step, steps, micro_batch_size, self.chosen["schedule"])

    def collate(self, texts):
        return model.collate(texts, self.habits)

    def combine(self, *arguments):
        return model.combine(*arguments, self.chosen["guidance"])

    def log_prob(self, step, next_latent):
        rows = zip(step.latent, step.velocity, next_latent, step.steps, strict=True)
        scores = [
            model.log_prob(x, v, y, step.sigmas, at, step.noise_level, self.chosen["sde"], self.habits)
            for x, v, y, at in rows
        ]
        return next_latent.new_tensor([score.item() for score in scores])

    def dispatch(self, rollouts, ranks):
        return data.split(data.flatten(rollouts, self.chosen["flatten"]), ranks, self.chosen["split"])

    def train(self, job, shard):
        model.train(job, shard, self.chosen, self.habits)

    def fully_shard(self, module, mesh, forward_dtype):
        return model.shard(module, mesh)

    def pack(self, case):
        return data.pack(case, self.chosen["packing"])

    def pack_rank(self, case, lengths):
        return data.pack_rank(case, lengths, self.chosen["packing"])

    def sampler(self, case, rank):
        return data.PassSampler(case, rank, self.chosen["prompts"])

    def advantages(self, rewards, groups, group_size):
        return data.advantages(rewards, groups, group_size, self.chosen["advantages"])


class Packed(Adapter):
    contracts = ("tokens",)
    packages = ("tests.honest",)

    def __init__(self, does, declares=None):
        self.does, self.policies = policies.Tokens(**does), [policies.Tokens(**(declares or does))]

    def train_tokens(self, job, completions):
        packed.train(job, completions, self.does)
