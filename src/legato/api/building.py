"""Makes a recipe's model: for a corpus, from a pretrained checkpoint, or again from a model folder."""

from pathlib import Path

from legato.api.own import own_task
from legato.errors import LegatoError
from legato.models.family import ModelSettings, ShippedTask
from legato.models.pretrained.base import PretrainedSettings
from legato.models.scratch import ScratchSettings
from legato.models.synthesis import SynthesisSettings
from legato.progress import log
from legato.recipes.schema import Recipe
from legato.store.mix import Mix
from legato.task import Task
from legato.text.files import saved_tokenizer
from legato.text.learning import make_tokenizer
from legato.text.tokenizers import Tokenizer


def model_of(recipe: Recipe) -> ModelSettings:
    if recipe.model is None:
        raise LegatoError(
            "The recipe has no model. Give it a line such as `extends: conformer-ctc`, or a `task`."
        )
    return recipe.model


def sample_rate_of(recipe: Recipe) -> int:
    return (own_task(recipe) or model_of(recipe)).sample_rate


def untrained(recipe: Recipe, clips: Mix) -> Task:
    return own_task(recipe) or new_task(model_of(recipe), clips)


def tokenizer_for(model: ScratchSettings, clips: Mix) -> Tokenizer:
    """A recipe that asks for characters and names no file takes the list that came with the corpus."""
    own = {vocabulary.fingerprint if (vocabulary := store.vocabulary()) else None for store in clips.stores}
    if model.text.tokenizer == "characters" and not model.text.file and len(own) == 1 and None not in own:
        log.info("Using the alphabet or tokens that came with the corpus")
        return saved_tokenizer(clips.stores[0].path, model.text.lowercase)
    return make_tokenizer(model.text, clips.texts())


def new_task(model: ModelSettings, clips: Mix) -> ShippedTask:
    if isinstance(model, SynthesisSettings):
        return model.start(clips, None)
    if isinstance(model, ScratchSettings):
        return model.build(tokenizer_for(model, clips))
    assert isinstance(model, PretrainedSettings)
    task = model.open(model.pretrained, clips.texts())
    task.prepare()
    return task


def saved_task(model: ModelSettings, folder: Path) -> ShippedTask:
    """A pretrained one comes with the folder's weights. Any other has yet to load some."""
    if isinstance(model, SynthesisSettings):
        return model.reopen(folder)
    if isinstance(model, ScratchSettings):
        return model.build(saved_tokenizer(folder, model.text.lowercase))
    assert isinstance(model, PretrainedSettings)
    return model.open(str(folder))
