"""What a sweep is about to spend."""

from collections.abc import Sequence
from itertools import groupby

from k3train.model.counts import count
from k3train.plan.machines import H100
from k3train.scaling.grid import Ladder
from k3train.scaling.records import result
from k3train.units import duration, short

MFU = 0.15  # a guess for small models


def still_to_do(ladder: Ladder) -> tuple[int, float]:
    """Steps and FLOPs. A point pays only for what follows the fork of the one before it."""
    forks = [0, *(point.fork for point in ladder)]
    left = [(point, point.steps - fork) for point, fork in zip(ladder, forks, strict=False) if not result(point)]
    return sum(steps for _, steps in left), sum(point.flops * steps / point.steps for point, steps in left)


def cost(ladders: Sequence[Ladder], forecast_flops: float) -> str:
    rows = [("variant", "width", "active", "points", "to run", "longest", "steps", "FLOPs")]
    total = forecast_flops
    for (variant, _), members in groupby(ladders, lambda ladder: ladder[0].line[:2]):
        group = list(members)
        points = [point for ladder in group for point in ladder]
        steps, flops = map(sum, zip(*map(still_to_do, group), strict=True))
        model, left, total = points[0].recipe.model, sum(not result(point) for point in points), total + flops
        size = (variant, str(model.hidden), short(count(model).active), str(len(points)), str(left))
        rows.append((*size, f"{short(max(point.tokens for point in points))} tokens", f"{steps:,}", f"{flops:.2e}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    seconds = total / (MFU * H100.flops)
    larger = f", {forecast_flops:.2e} of them to check the forecast" * bool(forecast_flops)
    long = f" One H100 at {MFU:.0%} MFU would take {duration(seconds)}." * (seconds >= 60)
    return "\n".join([*lines, f"To spend: {total:.2e} FLOPs{larger}.{long}"])
