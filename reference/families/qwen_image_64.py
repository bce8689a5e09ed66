"""The oracle calls QwenImage alike, however wide its latents are."""

from trainconform.reference.families.qwen_image import QwenImage

FAMILY = QwenImage()
