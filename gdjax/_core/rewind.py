"""Takes a run that stopped being finite back to its last finite step.

The loop makes only cheap checks. Since it is deterministic, replaying it finds the rest.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from gdjax._core.fit import stop_where
from gdjax._core.runner import Runner, where
from gdjax._core.state import NEVER, Run, Stop
from gdjax._types import Array


class _Search(NamedTuple):
    good: Run  # at the latest step known to be finite
    bad: Array  # the earliest step known not to be
    stride: Array


def rewind(runner: Runner, run: Run, earlier: Sequence[Run] = ()) -> Run:
    """`earlier` are copies of the run from before, which spare it a replay from its start."""
    search = functools.partial(_last_finite, runner)
    return runner.when(run.failed_step != NEVER, search, run, run, earlier)


def _last_finite(runner: Runner, run: Run, earlier: Sequence[Run]) -> Run:
    xp, failed = runner.xp, run.failed_step != NEVER
    if runner.task.batching.is_fed:  # Older batches are gone, and the newest may be to blame.
        start, bad = earlier[0], run.failed_step + 1
    else:
        (start, _), bad = runner.begin(run.settings), run.failed_step
    found = runner.repeat(
        lambda search: search.bad - search.good.step > 1,
        functools.partial(_narrow, runner),
        _Search(start, xp.where(failed, bad, 0), xp.ones_like(run.step)),
        earlier,
    )
    return stop_where(xp, failed, found.good, Stop.NOT_FINITE)


def _narrow(runner: Runner, search: _Search, earlier: Sequence[Run]) -> _Search:
    """The answer is nearly always just before the failure, so look back from there, then bisect."""
    xp, (good, bad, stride) = runner.xp, search
    guess = xp.maximum(bad - stride, good.step + (bad - good.step) // 2)
    replay = good
    for copy in earlier:
        replay = where(xp, (replay.step < copy.step) & (copy.step <= guess), copy, replay)
    replay = runner.run_to_stop_step(replay._replace(stop_step=guess))
    loss = runner.score(replay.settings, replay.scored).loss
    is_finite = xp.isfinite(loss) & (replay.failed_step == NEVER) & (replay.step == guess)
    return _Search(
        good=where(xp, is_finite, replay, good),
        bad=xp.where(is_finite, bad, guess),
        stride=2 * xp.minimum(stride, NEVER // 2),
    )
