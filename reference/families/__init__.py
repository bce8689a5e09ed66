"""Says how the oracle calls each family of models, such as Flux, SD3 or a causal language model.

Diffusion families differ in their arguments: how time is scaled, how positions are given, and what goes with the text.
The oracle builds these itself and never pads, because copying the trainer's arguments would copy its mistakes too.
`base.py` has what they share, and each other diffusion file has only what its family does differently.

A velocity is a diffusion model's prediction. A `Text` holds one prompt's embeddings, and the input image if the model
edits images. `Dynamics` holds the sampling settings, such as the guidance scale.
"""
