"""Wan 2.2: one expert denoises the noisiest steps, and another the rest."""

from trainconform.contract.observation import MAIN_NETWORK
from trainconform.contract.recipe import Dynamics
from trainconform.reference.families.base import Family

_BOUNDARY = 0.875


class Wan22(Family):
    def network(self, timestep: float, dynamics: Dynamics) -> str:
        return MAIN_NETWORK if timestep >= _BOUNDARY * dynamics.num_train_timesteps else "transformer_2"


FAMILY = Wan22()
