"""Shielded work, which continues after the call that started it is aborted or times out."""

from collections.abc import Awaitable, Callable

from returns.result import Failure, Result

from ..domain.errors import Aborted, ModelportError, Timeout
from .abort import Abort
from .services import Runtime


async def run_shielded[T](
    runtime: Runtime,
    job: Callable[[], Awaitable[Result[T, ModelportError]]],
    abort: Abort | None,
    timeout_s: float | None,
    activity: str,
) -> Result[T, ModelportError]:
    """Return the result of `job`, which continues on abort or timeout. `activity` describes it in errors."""
    job_group = runtime.create_job_group(1)
    job_group.start_job(job)
    results: list[Result[T, ModelportError]] = await job_group.wait_for_job(abort, timeout_s)
    if results:
        return results[0]
    if abort and abort.aborted:
        return Failure(Aborted())
    return Failure(Timeout(f"Timed out while {activity}. Increase `timeout_s`."))
