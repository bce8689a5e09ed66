"""Lists faults in a diffusion trainer's conditioning, guidance, SDE step and loss."""

from tests.broken import fault

MEAN_OF_MEANS = ("loop", "losses.sum() / pairs_per_step", "losses.mean() / len(step)")
UNTRIMMED = ("conditioning", "tokens = text.embeds[: text.length]", "tokens = text.embeds")

FAULTS = [
    fault(
        "mask one too long",
        "conditioning.collate conditioning.padding conditioning.batch-size gradient.micro-batch-size",
        ("conditioning", "< lengths[:, None]", "<= lengths[:, None]"),
    ),
    fault("expand keeps the padding", "conditioning.expand conditioning.same-forward conditioning.padding", UNTRIMMED),
    fault(
        "the loop drops the mask",
        "conditioning.padding guidance.joint-equals-split",
        ("loop", "for name, value in inputs.items()}", 'for name, value in inputs.items() if "mask" not in name}'),
    ),
    fault(
        "image shapes unchecked",
        "conditioning.mixed-shapes",
        ("conditioning", "if len({text.image_shape for text in texts}) > 1:", "if False:"),
    ),
    fault("norm over the tokens", "guidance.formula", ("guidance", "positive.norm(dim=-1", "positive.norm(dim=-2")),
    fault(
        "true-CFG scale 0 taken as unset",
        "guidance.formula",
        ("guidance", "if true_cfg_scale is None:", "if not true_cfg_scale:"),
    ),
    fault(
        "negative side first",
        "guidance.joint-order",
        ("loop", "positives + negatives", "negatives + positives"),
        ("loop", "positive, negative = both", "negative, positive = both"),
    ),
    fault(
        "halves swapped",
        "guidance.joint-equals-split gradient.guidance",
        ("loop", "positive, negative = both", "negative, positive = both"),
    ),
    fault("guides at scale 1", "guidance.missing-negative", ("loop", "if scale <= 1:", "if scale < 1:")),
    fault(
        "rescale without an epsilon",
        "guidance.finite",
        ("guidance", "torch.nn.functional.normalize(guided, dim=-1)", "guided / guided.norm(dim=-1, keepdim=True)"),
    ),
    fault("pole at sigma 1", "sde.log-prob", ("sde", "(1 - below_one)", "(1 - sigma)")),
    fault("sum for mean", "sde.log-prob", ("sde", "per_element.mean(", "per_element.sum(")),
    fault(
        "first row's step for all", "sde.batched", ("sde", "torch.tensor(step.steps,", "torch.tensor(step.steps[:1],")
    ),
    fault(
        "noise of unit size",
        "sde.sampling",
        ("sde", "_next_latent(step).sample()", "_next_latent(step).mean + torch.randn_like(step.latent)"),
    ),
    fault("latent stored in bf16", "sde.on-policy", ("sde", "return drawn,", "return drawn.bfloat16().float(),")),
    fault("sum without a mean", "gradient.oracle", ("loop", "losses.sum() / pairs_per_step", "losses.sum()")),
    fault("mean of means", "gradient.oracle gradient.micro-batch-size", MEAN_OF_MEANS),
    fault(
        "the loop rebuilds the sigmas",
        "gradient.oracle",
        (
            "loop",
            "    pairs_per_step, extra",
            "    sigmas[:-1] = timesteps / job.num_train_timesteps\n    pairs_per_step, extra",
        ),
    ),
    fault("no zero_grad", "gradient.steps", ("loop", "        job.optimizer.zero_grad()\n", "")),
    fault("remainder ignored", "gradient.no-silent-drop", ("loop", "None if extra else ", "")),
    fault("optimistic bound", "gradient.clipping", ("loop", "torch.minimum", "torch.maximum")),
    fault(
        "advantage clamped from above only", "gradient.clipping", ("loop", "clamp(-job.advantage_limit,", "clamp(None,")
    ),
    fault("clip range written out", "gradient.clipping", ("loop", "1 + job.clip_range", "1.2")),
    fault(
        "negative side detached",
        "gradient.guidance",
        ("loop", "combine(positive, negative,", "combine(positive, negative.detach(),"),
    ),
    fault(
        "equal indices mean one sample",
        "gradient.sample-identity",
        (
            "loop",
            "positives = [pair.positive for pair in batch]",
            "same = len({pair.sample_index for pair in batch}) == 1\n"
            "    positives = [batch[0].positive if same else pair.positive for pair in batch]",
        ),
    ),
    fault(
        "inputs not cast",
        "gradient.bf16",
        ("loop", "job.forward_dtype if value.is_floating_point() else value.dtype", "value.dtype"),
    ),
]
