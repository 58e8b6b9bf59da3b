"""Writes docs/keys.md from the recipe schema. A test holds the page to it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from legato.recipes.schema import FAMILIES, Recipe
from legato.settings import Settings

PAGE = Path(__file__).parent.parent / "docs" / "keys.md"
INTRODUCTION = """# Recipe keys

`python scripts/write_keys.py` writes this page from the schema. The defaults are the schema's own;
`legato recipes NAME` prints the values of a [shipped recipe](recipes.md).
"""
SECTIONS = {
    "Recognisers": [
        "conformer-ctc",
        "conformer-transducer",
        "deepspeech",
        "streaming-convnet",
        "whisper",
        "wav2vec2",
    ],
    "Recognisers from scratch": ["conformer-ctc", "conformer-transducer", "deepspeech", "streaming-convnet"],
    "Both Conformers": ["conformer-ctc", "conformer-transducer"],
    "Whisper and wav2vec2": ["whisper", "wav2vec2"],
    "Both Tacotrons": ["tacotron", "tacotron2"],
}


def choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return [f"`{one}`" for one in get_args(kind)]
    return [one for part in get_args(kind) for one in choices(part)]


def rows(section: type[Settings], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Settings):
            yield from rows(type(field.default), f"{prefix}{name}.")
        elif name not in ("model", "family"):
            default = "" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"
            options = choices(field.annotation)
            meaning = filter(None, [", ".join(options) * (len(options) > 1), field.description])
            yield f"| `{prefix}{name}` | {default} | {'; '.join(meaning)} |"


def page() -> str:
    """A key that several families share stands once."""
    left = {name: list(rows(section, "model.")) for name, section in FAMILIES.items()}
    tables = {"Every recipe": list(rows(Recipe))}
    for title, names in (SECTIONS | {f"`{name}`": [name] for name in FAMILIES}).items():
        tables[title] = [row for row in left[names[0]] if all(row in left[name] for name in names)]
        left |= {name: [row for row in left[name] if row not in tables[title]] for name in names}
    head = "| Key | Default | Meaning |", "|---|---|---|"
    parts = (
        "\n".join(["", f"## {title}", "", *head, *table, ""]) for title, table in tables.items() if table
    )
    return INTRODUCTION + "".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
