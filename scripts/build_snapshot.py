"""Rebuild the bundled catalog: python scripts/build_snapshot.py [api.json, as a path or a URL]"""

import argparse
import time
from pathlib import Path

from modelport.adapters.catalog.sources import CATALOG_URL, SNAPSHOT_PATH, download_catalog
from modelport.adapters.files import write_atomically
from modelport.domain.catalog.index import pack_catalog, parse_catalog


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=CATALOG_URL, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default=SNAPSHOT_PATH, help="default: the bundled snapshot")
    arguments = parser.parse_args()
    source = arguments.source
    try:
        catalog = parse_catalog(download_catalog(source) if "://" in source else Path(source).read_bytes())
    except (OSError, ValueError) as error:
        parser.error(f"{source}: {error}")
    providers = catalog.decode_all()
    snapshot_bytes = pack_catalog(providers, time.time())
    write_atomically(arguments.output, snapshot_bytes, mode=0o644)
    model_count = sum(map(len, providers.values()))
    skipped_count = sum(len(catalog.models(name).list_ids()) for name in catalog.providers) - model_count
    print(
        f"{len(providers)} providers, {model_count} models ({skipped_count} invalid models skipped), "
        f"{len(snapshot_bytes)} bytes"
    )


if __name__ == "__main__":
    main()
