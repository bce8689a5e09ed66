"""AuraFlow, which the suite does not have. The settings name this file: job.family = "aura_flow.py"."""

from trainconform.families import Diffusion, Encoder


class AuraFlow(Diffusion):
    checkpoints = r"auraflow"
    class_name = "AuraFlowTransformer2DModel"
    pipeline_name = "AuraFlowPipeline"
    encoders = (Encoder(width=8),)
    latent_shape = (2, 4, 4)
    divides_time = True

    def construct(self):
        return self.model_class(
            sample_size=4,
            in_channels=2,
            out_channels=2,
            num_mmdit_layers=1,
            num_single_dit_layers=1,
            attention_head_dim=8,
            num_attention_heads=2,
            joint_attention_dim=8,
            caption_projection_dim=16,
            pos_embed_max_size=4,
        )


FAMILY = AuraFlow()
