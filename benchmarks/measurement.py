"""Measurement functions for a worker process. Imports are minimal, because start-up time is measured."""

import gc
import json
import socket
import sys
import time

_LOOPBACK_HOSTS = ("127.0.0.1", b"127.0.0.1")


def get_peak_rss_mb():
    """Return this process's peak resident set size in MB. `ru_maxrss` would include its parent's."""
    with open("/proc/self/status") as status_file:
        return next(int(line.split()[1]) for line in status_file if line.startswith("VmHWM")) * 1024 / 1e6


def start_cpu_timer():
    """Run a full garbage collection, so that earlier garbage is not timed, and return the CPU time."""
    gc.collect()
    return time.process_time()


def measure_cpu_s(function):
    """Return the user and system CPU time of `function()` in seconds, summed over all threads."""
    start_cpu_s = time.process_time()
    function()
    return time.process_time() - start_cpu_s


def report_measurement(**measurement):
    """Send `measurement` to the parent process. The line has a prefix, because some peers also print."""
    print("\nMEASUREMENT", json.dumps(measurement), flush=True)


def restrict_to_loopback():
    """Reject DNS lookups and connections except to 127.0.0.1. Report each, as a peer may catch the error."""

    def wrap_socket_function(socket_function, get_host):
        def call_if_loopback(*arguments, **keywords):
            if (host := get_host(*arguments, **keywords)) not in _LOOPBACK_HOSTS:
                report_measurement(error=f"The library tried to connect to {host}.")
                raise PermissionError(f"The benchmark permits only the host 127.0.0.1, got {host}.")
            return socket_function(*arguments, **keywords)

        return call_if_loopback

    socket.getaddrinfo = wrap_socket_function(socket.getaddrinfo, lambda host, *_, **__: host)
    for method_name in ("connect", "connect_ex"):
        setattr(
            socket.socket,
            method_name,
            wrap_socket_function(getattr(socket.socket, method_name), lambda _, address: address[0]),
        )


def read_job():
    """Return the arguments that `WorkerRunner.run_worker` passed to this process."""
    return json.loads(sys.argv[1])
