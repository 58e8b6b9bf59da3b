"""wav2letter's flags, with the `.arch` file that they name."""

import posixpath
from collections.abc import Callable
from pathlib import Path
from typing import Any

from legato.encoding import read_text
from legato.errors import LegatoError
from legato.models.convnet.arch import Arch
from legato.recipes.converting import rules
from legato.recipes.converting.applying import apply
from legato.recipes.converting.rules import (
    Conversion,
    Rule,
    beta,
    boolean,
    choice,
    key,
    needless,
    number,
    only,
    option,
    unsupported,
    weight,
)

DEFAULTS = {
    "extends": "streaming-convnet",
    "model.loss_per": "clip",
    "model.text.tokenizer": "characters",
    "model.features.mels": 40,
    "model.features.normalise": "clip",
    "model.masks.time": 0,
    "model.masks.frequency": 0,
    "batch.clips": 1,
    "optimizer.rate": 1.0,
    "optimizer.betas": [0.9, 0.999],
    "optimizer.clip": None,
    "schedule.name": "constant",
    "schedule.warmup": 0,
}
MANY = 10_000  # epochs; a count beyond it is of updates, or means "never"


def _under(conversion: Conversion, folder: str, name: Any) -> str:
    return posixpath.join(str(conversion.settings.get(folder, "")), str(name))


def _lists(conversion: Conversion, value: Any) -> list[str]:
    """A validation list may have a name before a colon."""
    return [_under(conversion, "datadir", path.rpartition(":")[2]) for path in rules.paths(value)]


def _arch(conversion: Conversion, value: Any) -> tuple[str, str]:
    if (path := conversion.find(given := _under(conversion, "archdir", value))) is None:
        raise LegatoError(f"The flags name {given}, which is not there; put it beside them.")
    lines = [line.strip() for line in read_text(path).splitlines()]
    Arch.check(lines, int(number(conversion.settings.get("filterbanks", 40))), path)
    conversion.keys["model.arch"] = lines = list(filter(None, lines))
    return rules.TRANSLATED, f"model.arch has its {len(lines)} lines"


def _tokens(conversion: Conversion, value: Any) -> tuple[str, str]:
    return rules.alphabet(conversion, _under(conversion, "tokensdir", value))


def _lexicon(conversion: Conversion, value: Any) -> tuple[str, str]:
    tokens = _under(conversion, "tokensdir", conversion.settings.get("tokens", ""))
    if (path := conversion.find(str(value))) is None or conversion.find(tokens) is None:
        return rules.UNSUPPORTED, "it or its tokens are not here; set model.text.lexicon and model.text.file"
    if "lm" in conversion.settings:
        conversion.options["--lexicon"] = [str(path)]
    return conversion.set({"model.text.lexicon": str(path)})


def _loss_per(conversion: Conversion, _: Any) -> tuple[str, str]:
    settings = conversion.settings
    if (mode := settings.get("onorm", "none")) not in ("none", "target"):
        return rules.UNSUPPORTED, "the loss is divided by clips or by tokens"
    per = "clip" if mode == "none" else "root" if boolean(settings.get("sqnorm", False)) else "token"
    return conversion.set({"model.loss_per": per})


def _if_set(rule: Callable[[Conversion, float], tuple[str, str]], otherwise: str = "it is off") -> Rule:
    return lambda conversion, value: (
        rule(conversion, number(value)) if number(value) else (rules.NEEDLESS, otherwise)
    )


def _length(conversion: Conversion, count: float) -> tuple[str, str]:
    return conversion.set({"train.epochs" if count < MANY else "train.steps": count})


def _decay(_: Conversion, value: Any) -> tuple[str, str]:
    if number(value) >= MANY:
        return rules.NEEDLESS, "it never comes"
    return rules.UNSUPPORTED, "the rate is not halved; schedule.name=cosine lowers it"


def _run_folder(conversion: Conversion, _: Any) -> tuple[str, str]:
    return rules.run_folder(conversion, _under(conversion, "rundir", conversion.settings.get("runname", "")))


def _seconds(milliseconds: Any) -> float:
    return number(milliseconds) / 1000


RULES: dict[str, Rule] = {
    "train": option("--train", _lists),
    "valid": option("--valid", _lists),
    "test": option("test", _lists),
    "datadir|archdir|tokensdir|flagsfile": lambda *_: (rules.TRANSLATED, "followed to the files"),
    "rundir|runname": _run_folder,
    "arch": _arch,
    "tokens": _tokens,
    "lexicon": _lexicon,
    "usewordpiece": key("model.text.tokenizer", lambda on: "sentencepiece" if boolean(on) else "characters"),
    "wordseparator": only("_", "|"),
    "criterion": only("ctc"),
    "onorm|sqnorm": _loss_per,
    "lr": key("optimizer.rate"),
    "momentum": key("optimizer.momentum"),
    "weightdecay": key("optimizer.weight_decay"),
    "maxgradnorm": key("optimizer.clip", lambda norm: number(norm) or None),
    "netoptim": choice("optimizer.name", {"sgd": "sgd", "adam": "adamw"}),
    "adambeta1": beta(0),
    "adambeta2": beta(1),
    "optimepsilon": key("optimizer.epsilon"),
    "warmup": _if_set(key("schedule.warmup_steps")),
    "lr_decay|stepsize": _decay,
    "gamma|lr_decay_step": needless("the rate is not lowered in steps"),
    "iter": _if_set(_length),
    "seed": key("seed"),
    "batchsize": key("batch.clips", remark="on each GPU"),
    "mfsc": only(True),
    "mfcc|pow": unsupported("the features are log-mel"),
    "filterbanks": key("model.features.mels"),
    "samplerate": key("model.features.sample_rate"),
    "framesizems": key("model.features.window_ms"),
    "framestridems": key("model.features.step_ms"),
    "localnrmlleftctx": _if_set(
        lambda conversion, n: conversion.set(
            {"model.features.normalise": "local", "model.features.local_frames": n}
        )
    ),
    "localnrmlrightctx": unsupported("local normalisation looks only back"),
    "minisz": key("model.limits.shortest_seconds", _seconds),
    "maxisz": key("model.limits.seconds", _seconds),
    "mintsz": _if_set(key("model.limits.fewest_tokens")),
    "maxtsz": key("model.limits.tokens"),
    "reportiters": _if_set(
        lambda conversion, n: conversion.set(
            dict.fromkeys(("log.every", "valid.every", "checkpoint.every"), n)
        ),
        "validation is once an epoch by default",
    ),
    "lm": option("--lm"),
    "beamsize": weight("--beam-width"),
    "lmweight": lambda conversion, value: weight("--lm-alpha")(
        conversion, number(value) / 2.302585
    ),  # decimal
    "wordscore": weight("--lm-beta"),
    "lrcrit|critoptim": needless("CTC has no weights of its own"),
    "pcttraineval": needless("error rates come from validation"),
    "nthread|input|target|channels": rules.PACKED,
    "dataorder|inputbinsize|outputbinsize|noresample": rules.SHUFFLED,
    "enable_distributed|world_rank|world_size|rndv_filepath": needless(
        "every visible GPU is used, and the ranks of mpirun are joined"
    ),
    "minloglevel|logtostderr": rules.PROGRESS,
}


def convert(source: Path, flags: dict[str, Any]) -> Conversion:
    if "arch" not in flags:
        raise LegatoError(f"{source} has no --arch. Add the one that the command line gave.")
    flags = flags | {"criterion": flags.get("criterion", "asg")}  # its default, which must not pass unsaid
    conversion = apply(Conversion("wav2letter", source, flags, dict(DEFAULTS), shell=True), RULES)
    if "model.arch" not in conversion.keys:  # the recipe's own architecture needs its own features
        del conversion.keys["model.features.mels"]
    return conversion
