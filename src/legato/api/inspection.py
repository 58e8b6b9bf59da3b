"""Looks at a corpus through a recipe's eyes."""

from legato.errors import LegatoError
from legato.models.recognition import RecogniserSettings
from legato.progress import log
from legato.recipes.schema import Recipe
from legato.store.mix import Mix
from legato.text.files import saved_tokenizer
from legato.text.learning import make_tokenizer
from legato.text.tokenizers import Tokenizer


def model_of(recipe: Recipe) -> RecogniserSettings:
    if recipe.model is None:
        raise LegatoError("The recipe has no model. Start it with a line such as `extends: conformer-ctc`.")
    return recipe.model


def tokenizer_for(model: RecogniserSettings, clips: Mix) -> Tokenizer:
    """A recipe that asks for characters and names no file takes the list that came with the corpus."""
    own = {vocabulary.fingerprint if (vocabulary := store.vocabulary()) else None for store in clips.stores}
    if model.text.tokenizer == "characters" and not model.text.file and len(own) == 1 and None not in own:
        log.info("Using the alphabet or tokens that came with the corpus")
        return saved_tokenizer(clips.stores[0].path, model.text.lowercase)
    return make_tokenizer(model.text, clips.texts())
