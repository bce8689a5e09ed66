"""In place of a real reward model."""


def score(images, prompts):
    return images.mean((1, 2, 3)).tolist()
