"""Scores an image by its mean brightness, where a real job would call a reward model."""


def score(images, prompts):
    return images.mean((1, 2, 3)).tolist()
