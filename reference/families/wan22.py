"""Wan 2.2: one expert denoises the noisiest steps, and another the rest."""

from trainconform.contract.observation import MAIN_NETWORK
from trainconform.contract.recipe import Dynamics
from trainconform.reference.families.base import Family


class TwoExperts(Family):
    def __init__(self, boundary: float) -> None:
        """`boundary` is the share of the greatest timestep below which the second expert takes over."""
        super().__init__()
        self.boundary = boundary

    def network(self, timestep: float, dynamics: Dynamics) -> str:
        return MAIN_NETWORK if timestep >= self.boundary * dynamics.num_train_timesteps else "transformer_2"
