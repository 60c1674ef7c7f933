"""How search and research behave. docs/recall.md explains each setting."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from remory.search.ranking import DEFAULT_QUANTILE
from remory.settings import Settings


class RecallSettings(Settings):
    search_deadline_s: PositiveFloat = 1
    atom_quantile: float = Field(default=DEFAULT_QUANTILE, ge=0, le=1)
    index_busy_share: float = Field(default=0.02, gt=0, le=1)
    research_rounds: PositiveInt = 3
    research_memos: NonNegativeInt = 32
