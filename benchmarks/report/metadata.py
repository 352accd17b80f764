"""The machine and versions of a run."""

import os
import platform
import re
from datetime import date
from pathlib import Path

from ..comparison.entries import LIBRARY_ENTRIES


def collect_metadata(options):
    """Return the machine and versions to store with the results."""
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = match[1] if match else platform.machine()
    packages = " ".join(package for entry in LIBRARY_ENTRIES.values() for package in entry.packages)
    return {
        "date": date.today().isoformat(),
        "machine": f"{os.cpu_count()} cores of {processor}, {platform.system()}",
        "python": platform.python_version(),
        "repeats": options.repeats,
        "peers": dict(re.findall(r"([\w-]+)(?:\[\S+\])?==(\S+)", packages)),
    }


def describe_metadata(results):
    """Return a sentence that describes the machine and the library versions."""
    metadata = results["metadata"]
    peers = ", ".join(f"{name} {version}" for name, version in metadata["peers"].items())
    return (
        f"Measured on {metadata['date']}, on {metadata['machine']}, with Python {metadata['python']}. "
        f"Repeats: {metadata['repeats']}.\nPeers: {peers}."
    )
