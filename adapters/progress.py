"""A batch's progress bar, on standard error."""

import sys
from decimal import Decimal
from typing import Any

from returns.pipeline import is_successful
from returns.result import Result
from tqdm import tqdm

from ..domain.errors import ModelportError
from ..domain.reply import Reply


class ProgressBar:
    """A bar with the completed count, rate, failures and cost. `total` is `None` if it is unknown."""

    def __init__(self, total: int | None) -> None:
        # A log file retains every redraw, so redraw less often when stderr is not a terminal.
        interval_s = 0.1 if sys.stderr is not None and sys.stderr.isatty() else 5.0
        self._bar = tqdm(total=total, unit=" items", mininterval=interval_s, miniters=1, dynamic_ncols=True)
        self._failure_count = 0
        self._cost = Decimal(0)

    def record_outcome(self, outcome: Result[Reply[Any], ModelportError]) -> None:
        if is_successful(outcome):
            self._cost += outcome.unwrap().cost or 0
        else:
            self._cost += outcome.failure().cost or 0
            self._failure_count += 1
        cost_text = f", ${self._cost:.4f}" if self._cost else ""
        self._bar.set_postfix_str(f"{self._failure_count} failed{cost_text}", refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()
