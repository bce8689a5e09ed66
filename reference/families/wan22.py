"""Tells the oracle which of Wan 2.2's two networks (experts) to run at a timestep.

One denoises the noisiest steps and the other the rest, so a step must be scored by the expert that sampled it.
"""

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
