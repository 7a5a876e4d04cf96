"""Takes runs that stopped being finite back to their last finite step.

The loop makes only cheap checks. Since it is deterministic, replaying it finds the rest.
"""

from collections.abc import Callable, Sequence

import numpy as np

from gdjax._core.state import NEVER
from gdjax._host.runner import Runner, Snapshot, add_up, where
from gdjax._result.status import Stop


def rewind(
    runner: Runner,
    members: np.ndarray,
    now: Snapshot,
    earlier: Sequence[Snapshot],
    check_cancelled: Callable[[], None],
) -> Snapshot:
    """`earlier` holds snapshots of the same tile to replay from, the latest first."""
    bad = np.asarray(now.runs.failed_step).astype(np.int64)
    failed = bad != NEVER
    if not failed.any():
        return now
    origin, _ = runner.begin(members)
    good, found = np.zeros_like(bad), origin
    stride = 1
    # The answer is nearly always just before the failure, so look back from there, then bisect.
    while (searching := failed & (bad - good > 1)).any():
        guess = np.where(searching, np.maximum(bad - stride, (good + bad) // 2), 0)
        replay = next(s for s in (*earlier, origin) if s.step <= guess[searching].min())
        replay = replay._replace(runs=replay.runs._replace(last_step=guess.astype(np.int32)))
        while replay.step < guess.max():
            check_cancelled()
            replay, _ = runner.advance(replay, min(runner.reach(replay.step), int(guess.max())))
        parts = [runner.assess(members, replay.params, x) for x in runner.score_parts]
        finite = np.isfinite(add_up(parts).loss)
        finite &= np.asarray(replay.runs.failed_step) == NEVER
        found = _merge(searching & finite, replay, found)
        good = np.where(searching & finite, guess, good)
        bad = np.where(searching & ~finite, guess, bad)
        stride *= 2
    stopped = found.runs._replace(
        last_step=good.astype(np.int32),
        stop=np.full(len(bad), Stop.NOT_FINITE, np.int32),
        failed_step=np.full(len(bad), NEVER, np.int32),
    )
    return _merge(failed, found._replace(runs=stopped), now)


def _merge(chosen: np.ndarray, snapshot: Snapshot, otherwise: Snapshot) -> Snapshot:
    return Snapshot(otherwise.step, *where(chosen, snapshot[1:], otherwise[1:]))
