"""TRL with Liger's fused loss."""

from trainconform import policies
from trainconform.adapters import Trl


class WithLiger(Trl):
    policies = (policies.Objective(mode="liger", denominator="generation-batch"),)
