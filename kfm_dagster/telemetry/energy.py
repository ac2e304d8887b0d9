"""Estimates of energy and CO2 from CPU time. Nothing here is measured at a meter."""

import math
import os
from dataclasses import dataclass

from kfm_dagster.model.errors import UsageError


@dataclass(frozen=True, slots=True, kw_only=True)
class Factors:
    """The power that one busy core draws, and what the grid emits. The defaults are round guesses."""

    cpu_watts: float = 10.0
    co2_g_per_kwh: float = 400.0

    @classmethod
    def from_environment(cls) -> "Factors":
        default = cls()
        return cls(
            cpu_watts=_factor("KFM_CPU_WATTS", default.cpu_watts),
            co2_g_per_kwh=_factor("KFM_CO2_G_PER_KWH", default.co2_g_per_kwh),
        )

    def energy_wh(self, cpu_seconds: float) -> float:
        return cpu_seconds * self.cpu_watts / 3600

    def co2_g(self, cpu_seconds: float) -> float:
        return self.energy_wh(cpu_seconds) / 1000 * self.co2_g_per_kwh


def _factor(name: str, default: float) -> float:
    text = os.environ.get(name, "").strip()
    try:
        value = float(text) if text else default
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise UsageError(f"{name} is {text!r}. Set it to a number that is 0 or more, such as {default:g}.")
    return value
