"""The base of every section of a recipe. Each component defines its own section beside its code."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """Immutable settings in which a misspelt key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
