"""The results of one problem's runs, stacked, from which each `Result` is cut when asked for."""

import dataclasses
from typing import Any

import jax
import numpy as np

from gdjax._core.state import Ending, Records
from gdjax._result.message import Circumstances
from gdjax._result.result import Naming, Result, to_jax


@dataclasses.dataclass(frozen=True)
class Outcome:
    ending: Ending  # with a first axis of runs
    naming: Naming
    chosen_rates: np.ndarray | None  # by "auto"
    errors: dict[int, str]  # that runs' own code raised
    uphill: tuple[str, ...]  # the arrays that the optimizer moves the wrong way
    takes_step: bool
    recent_loss: np.ndarray | None  # over the last batches of an iterable
    saved: Any  # what `resume` needs, which only the host reads

    def result(self, number: int, settings: dict[str, Any]) -> Result:
        run = jax.tree.map(lambda leaf: leaf[number], self.ending)
        records = Records(
            jax.tree.map(lambda timeline: timeline[: run.entries + 1], run.records.history),
            [timeline[: run.steps + 1] for timeline in run.records.trajectory],
        )
        run = self.naming.layout.ending_as_given(run._replace(records=records))
        if self.chosen_rates is not None:
            # Through text, which gives the short number that the search tried.
            settings = settings | {"learning_rate": float(str(self.chosen_rates[number]))}
        params, state = to_jax((run.params, run.state))
        known = Circumstances(
            self.errors.get(number),
            self.uphill,
            self.chosen_rates is not None,
            takes_step=self.takes_step,
        )
        return Result._of(
            run._replace(params=params, state=state),
            self.naming,
            settings,
            known,
            self.saved and self.saved.of_run(number, records),
        )
