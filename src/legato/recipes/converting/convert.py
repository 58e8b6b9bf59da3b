"""Tells which trainer a file is for, and writes its recipe and its commands."""

import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from legato.encoding import decode
from legato.errors import LegatoError
from legato.files import atomic
from legato.recipes.converting import coqui_stt, coqui_tts, tensorflowasr, wav2letter
from legato.recipes.converting.configs import read_json, read_yaml, without_template
from legato.recipes.converting.flags import read_flags
from legato.recipes.converting.rules import UNSUPPORTED, Conversion, Note
from legato.recipes.files import flatten, nest

LARGEST = 2**20  # bytes
HEADING = "# Converted from the settings of "
TRAINING = "--train", "--valid", "--init", "--out"
WAV2LETTER_FLAGS = {"arch", "criterion", "tokens", "batchsize"}
COQUI_STT_FLAGS = {"train_files", "n_hidden", "alphabet_config_path", "train_batch_size"}


def read(source: Path) -> Conversion:
    text = _text(source)
    if re.search(r"^(speech|model)_config:", text, re.M):
        plain, left_out = without_template(text)
        conversion = tensorflowasr.convert(source, dict(flatten(read_yaml(source, plain))))
        why = "a template's statements are not run, so what it would add is left out"
        conversion.notes += [Note("template", statement, UNSUPPORTED, why) for statement in left_out]
        return conversion
    flags = read_json(source, text) if text.lstrip().startswith("{") else read_flags(source, text)
    if "model" in flags and "audio" in flags:
        return coqui_tts.convert(source, dict(flatten(flags)))
    lost = []
    for name in "flagsfile", "flagfile":  # the command line overrides them
        named = flags.get(name)
        if named and isinstance(named, str):
            path = Conversion("", source, {}, {}, shell=True).find(named)
            if path is None:
                lost.append(
                    Note(name, flags.pop(name), UNSUPPORTED, "it is not here, so its flags are left out")
                )
            else:
                flags = read_flags(path, _text(path)) | flags
    flags.pop("flagfile", None)
    if lost and "arch" not in flags and not COQUI_STT_FLAGS & flags.keys():
        raise LegatoError(f"{source} names {lost[0].value}, which is not there. Put it beside that file.")
    conversion = _convert_flags(source, flags)
    conversion.notes += lost
    return conversion


def _convert_flags(source: Path, flags: dict[str, Any]) -> Conversion:
    if WAV2LETTER_FLAGS & flags.keys():
        return wav2letter.convert(source, flags)
    if COQUI_STT_FLAGS & flags.keys():
        return coqui_stt.convert(source, flags)
    raise LegatoError(
        f"{source} is not a command or flags file of Coqui STT or wav2letter, "
        "nor a config of TensorFlowASR, Mozilla TTS or Coqui TTS."
    )


def _text(path: Path) -> str:
    if path.is_file() and path.stat().st_size > LARGEST:
        raise LegatoError(f"{path} is larger than {LARGEST >> 20} MiB, the limit for a file of settings.")
    try:
        with path.open("rb") as file:
            return decode(file.read(LARGEST), path)
    except OSError as error:
        raise LegatoError(f"Cannot read {path}: {error.strerror}.") from error


def write(conversion: Conversion, out: Path) -> None:
    """A file that is already there may have been edited since, so only an equal one is replaced."""
    body = yaml.safe_dump(nest(conversion.keys), sort_keys=False, allow_unicode=True)
    content = f"{HEADING}{conversion.trainer}\n{body}".encode()
    if out.exists() and not (out.is_file() and out.read_bytes() == content):
        raise LegatoError(f"{out} exists already. Choose another --out, or remove it.")
    with atomic(out) as temporary:
        temporary.write_bytes(content)


def commands(conversion: Conversion, recipe: Path) -> list[str]:
    """The one that trains, then those that evaluate."""
    options = {"--train": ["SOURCE"], "--out": [f"runs/{recipe.stem}"]} | conversion.options
    quote = _quote_around_variables if conversion.shell else shlex.quote

    def words(names: Any) -> str:
        return "".join(f" {name} {quote(value)}" for name in names for value in options.get(name, []))

    decoding = words(name for name in options if name not in (*TRAINING, "test"))
    if "--lm" not in options and "--lm-" in decoding:
        decoding = f" --lm LM{decoding}"
    tests = options.get("test", ["SOURCE"] if decoding else [])
    return [
        f"legato train {shlex.quote(str(recipe))}{words(TRAINING)}",
        *(f"legato evaluate {quote(options['--out'][0])} {quote(test)}{decoding}" for test in tests),
    ]


def _quote_around_variables(word: str) -> str:
    """A plain variable still expands, as in the old command. All else is literal."""
    parts = re.split(r"(\$\w+|\$\{\w+\})", re.sub(r"^~(?=/)", "$HOME", word))
    return "".join(f'"{part}"' if n % 2 else shlex.quote(part) for n, part in enumerate(parts) if part)
