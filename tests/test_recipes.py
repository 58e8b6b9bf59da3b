import pytest

from legato import LegatoError
from legato.recipes.files import parse_overrides, shipped
from legato.recipes.loading import load_recipe


@pytest.mark.parametrize("name", shipped())
def test_a_printed_recipe_loads_to_the_same(name, cli, tmp_path):
    (tmp_path / "copy.yaml").write_text(cli("recipes", name).out)
    assert load_recipe(tmp_path / "copy.yaml") == load_recipe(name)
    assert name in cli("recipes").out


def test_a_file_extends_a_recipe_and_the_command_line_has_the_last_word(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(
        "extends: conformer-ctc\nseed: 3\nmodel:\n  encoder: {blocks: 2}\n  text: {file: abc.txt}\n"
    )
    recipe = load_recipe(path, parse_overrides(["seed=4", "optimizer.rate=3e-4", "train.steps=7"]))
    assert (recipe.seed, recipe.optimizer.rate) == (4, 3e-4)
    assert (recipe.model.encoder.blocks, recipe.model.encoder.width) == (2, 144)
    assert recipe.model.text.file == str(tmp_path / "abc.txt")
    assert recipe.train.length(steps_per_epoch=5) == 7


def test_epochs_replace_a_recipes_steps():
    assert load_recipe("conformer-ctc-tiny", {"train.epochs": 1000}).train.length(100) == 100_000


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.step=5", "Did you mean 'train.steps'"),
        ("dropout=0", "Did you mean 'model.encoder.dropout'"),
        ("optimizer=sgd", "is a section"),
        ("train.steps=-1", "Bad train.steps = -1"),
        ("batch.seconds=lots", "number.*or it must be 'auto'"),
        ("model.encoder.heads=7", "must be a multiple of heads"),
        ("model.family=conformer", "Did you mean 'conformer-ctc'"),
        ("augment.speeds=[]", "at least one"),
        ("steps", "Expected KEY=VALUE"),
    ],
)
def test_a_wrong_setting_is_named(word, message):
    with pytest.raises(LegatoError, match=message):
        load_recipe("conformer-ctc", parse_overrides([word]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("extends: mine.yaml", "extends itself"),
        ("seed: 1\n  x: [", "line 2"),
        ("- a list", "holds no recipe keys"),
        ("a: &a {b: *a}", "with its aliases written out"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, content, message):
    (tmp_path / "mine.yaml").write_text(content)
    with pytest.raises(LegatoError, match=message):
        load_recipe(tmp_path / "mine.yaml")
