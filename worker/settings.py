"""Settings that docs/deployment.md explains."""

from pydantic import NonNegativeFloat

from remory.settings import Settings


class IntakeSettings(Settings):
    engine_wait_s: NonNegativeFloat = 0
