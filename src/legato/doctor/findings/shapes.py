"""What the shapes of the batches cost: padding, and work that is done for each new shape."""

from collections.abc import Iterator

import numpy as np

from legato.doctor.culprits import Samples, mostly_in
from legato.doctor.findings.finding import Finding, at, duration
from legato.doctor.traces import Event, Rank, Run, fact, spent

LEAST_PADDING = 0.3
LEFT_BY_BUCKETS = 0.04
FEWEST = 3  # steps of each sort, before two sorts are compared
CERTAIN = 4  # standard errors
WORK = "forward", "backward", "other"
PHASES = "forward", "backward", "before", "after", "optimizer"


def padding_share(totals: Event) -> float | None:
    if totals.get("padded"):
        return float(1 - totals["audio"] / totals["padded"])
    return totals["padding"]["empty"] / totals["padding"]["size"] if "padding" in totals else None


def padding(run: Run, rank: Rank) -> Iterator[Finding]:
    share = padding_share(rank.totals)
    if share is None or share < LEAST_PADDING or rank.latest("operators").get("packs"):
        return
    model = rank.time["forward"] + rank.time["backward"]
    model += 0 if run.own or rank.fact("forwards") or rank.fact("fetch") else rank.time["other"]
    saved = model * (1 - ((1 - share) / (1 - LEFT_BY_BUCKETS)) ** _growth(rank))
    shapes = {tuple(step["shape"]) for step in rank.steady if "shape" in step}
    evidence = f"{share:.0%} of what the model computes on is padding."
    fix = "Put clips of similar length in one batch, with a bucketing sampler or `legato.Plan`."
    if run.own:
        fix = "Lower batch.memory_gb, so that an update is cut into more pieces, each of similar lengths."
    elif len(shapes) == 1:
        evidence += f" Every batch has the shape {list(*shapes)}."
        fix = f"Pad only to the longest clip of each batch. {fix}"
    yield Finding("padding", evidence, fix, rank.number, saved=saved)


def _growth(rank: Rank) -> float:
    """The power of the batch's size with which its time grows: 1, unless the steps show otherwise."""
    steps = [step for step in rank.steady if step.get("size") and "count" not in step]
    if len(steps) < 4 * FEWEST:
        return 1.0
    sizes, times = np.log([[step["size"], spent(step, "forward", "backward")] for step in steps]).T
    if sizes.std() < 0.1 or np.corrcoef(sizes, times)[0, 1] < 0.7:
        return 1.0
    return float(np.clip(np.polyfit(sizes, times, 1)[0], 0.3, 2))


def new_shapes(run: Run, rank: Rank) -> Iterator[Finding]:
    fresh = [step for step in rank.steady if step.get("new_shapes")]
    compiling = Samples.of(rank, *PHASES).tagged("compile")
    compiles = (
        sum(Samples.of(rank, *PHASES, steps=[step]).tagged("compile").seconds > 0 for step in rank.steady)
        if compiling.seconds
        else 0
    )
    count = rank.fact("new_shapes")
    saved = max(count * _cost_of_a_shape(rank), compiling.seconds if compiles >= FEWEST else 0)
    fix = "Pad each batch up to one of a few lengths, so that shapes repeat."
    if saved > 0:
        places = (compiling if compiles >= FEWEST else Samples.of(rank, *PHASES, steps=fresh)).culprits()
        times = count or compiles
        what = "bring an input shape not seen before" if count else "compile the model again"
        evidence = (
            f"{times:,} of {rank.count:,} steady steps {what}, and each then takes "
            f"{duration(saved / times)} longer{mostly_in(places)}."
        )
        fix += " Or pass dynamic=True to torch.compile." if rank.setting.get("compiled") else ""
        yield Finding("new-shapes", evidence, fix, rank.number, culprit=at(places), saved=saved)
    elif rank.on_gpu and rank.setting.get("autotune") and rank.count - count < FEWEST <= count:
        evidence = (
            "Every step has a new input shape, and cudnn.benchmark searches for kernels again for each."
        )
        yield Finding(
            "new-shapes", evidence, f"Set torch.backends.cudnn.benchmark = False. Or: {fix}", rank.number
        )


def _cost_of_a_shape(rank: Rank) -> float:
    """What a step with a new shape takes beyond one of the same size, if that is beyond doubt."""
    steps = [step for step in rank.steady if step.get("size") and "count" not in step]
    new = np.array([fact(step, "new_shapes") for step in steps], float)
    if min((new > 0).sum(), (new == 0).sum()) < FEWEST:
        return 0.0
    sizes, times = np.array([[step["size"], spent(step, *WORK)] for step in steps]).T
    design = np.stack([new, np.ones(len(steps)), sizes / sizes.mean()], 1)
    inverse = np.linalg.pinv(design)
    fitted = inverse @ times
    error = (times - design @ fitted).std() * np.linalg.norm(inverse[0])
    return float(fitted[0]) if fitted[0] > CERTAIN * error else 0.0
