"""An adapter that judges TRL's objective with Liger's fused loss switched on."""

from trainconform import policies
from trainconform.adapters import Trl


class WithLiger(Trl):
    policies = (policies.Objective(mode="liger", denominator="generation-batch"),)
