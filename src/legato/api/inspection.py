"""Looks at a corpus through a recipe's eyes."""

from legato.api.screening import Screening
from legato.errors import LegatoError
from legato.models.recognition import RecogniserSettings
from legato.recipes.schema import Recipe
from legato.store.overview import Problem
from legato.store.reader import Store
from legato.text.tokenizers import make_tokenizer


def model_of(recipe: Recipe) -> RecogniserSettings:
    if recipe.model is None:
        raise LegatoError("The recipe has no model. Start it with a line such as `extends: conformer-ctc`.")
    return recipe.model


def unusable_clips(store: Store, recipe: Recipe) -> list[Problem]:
    """The clips that `train` would set aside."""
    model = model_of(recipe)
    task = model.build(make_tokenizer(model.text, store.texts()))
    return Screening(task, store, recipe.augment.speeds).problems
