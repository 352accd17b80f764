"""The limit on threads inside libcurl."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelport.adapters.http.curl.blocking import CurlSemaphore


def acquire_and_release_permit(semaphore):
    with semaphore:
        return "acquired"


def test_full_semaphore_blocks_until_release():
    semaphore = CurlSemaphore(permit_count=2, timeout_s=60)
    with ThreadPoolExecutor(1) as pool, semaphore:
        with semaphore:
            blocked_future = pool.submit(acquire_and_release_permit, semaphore)
            with pytest.raises(TimeoutError):
                blocked_future.result(0.1)
        assert blocked_future.result(10) == "acquired"


def test_semaphore_is_released_on_exception():
    semaphore = CurlSemaphore(permit_count=1, timeout_s=60)
    with pytest.raises(KeyError), semaphore:
        raise KeyError
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(acquire_and_release_permit, semaphore).result(10) == "acquired"


def test_acquire_proceeds_after_timeout_if_permit_is_never_released():
    semaphore = CurlSemaphore(permit_count=1, timeout_s=0.01)
    owner_thread = threading.Thread(target=semaphore.__enter__)
    owner_thread.start()
    owner_thread.join()
    assert acquire_and_release_permit(semaphore) == "acquired"


FORK_SCRIPT = """
import os, signal
from modelport.adapters.http.curl.blocking import CURL_SEMAPHORE, MAX_THREADS
for _ in range(MAX_THREADS):
    CURL_SEMAPHORE.__enter__()
if not os.fork():
    signal.alarm(10)
    with CURL_SEMAPHORE:
        print("acquired", flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Requires fork")
def test_forked_child_does_not_wait_for_parent_threads():
    assert subprocess.check_output([sys.executable, "-c", FORK_SCRIPT], text=True) == "acquired\n"
