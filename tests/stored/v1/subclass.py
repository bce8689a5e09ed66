"""A subclass of a shipped adapter, as one was written when QwenImage was the only model."""

from trainconform import Text, policies
from trainconform.adapters import Reference


class Mine(Reference):
    name = "mine"
    packages = ("forked_trainer",)
    policies = (*Reference.policies, policies.Guidance(rescale="true-cfg"))

    def collate(self, texts):
        # Builds texts by position, and takes the first one's shape for all.
        built = super().collate([Text(text.embeds, text.length, texts[0].image_shape) for text in texts])
        assert built["encoder_hidden_states_mask"].shape[0] == len(texts)
        return built

    def train(self, job, shard):
        assert self.mode == "default" and type(job.model).__name__ == "QwenImageTransformer2DModel"
        super().train(job, shard)
