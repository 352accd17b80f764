"""Label reviews on a Dask cluster: each partition is one batch on a worker.

pip install "dask[distributed]"
python examples/dask_batch.py [provider/model]
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import distributed
from returns.result import Result

import modelport as mp

SAMPLE_REVIEWS = [
    "Arrived early and works well.",
    "The handle broke on the second day.",
    "It is a kettle.",
    "Better than the one it replaced.",
    "Support never answered.",
    "Does the job, loudly.",
]
REVIEWS_PER_PARTITION = 2


@dataclass(frozen=True)
class Label:
    sentiment: Literal["positive", "negative", "mixed", "neutral"]


LabelResult = Result[mp.Reply[Label], mp.ModelportError]


def label_partition(reviews: Sequence[str], layer: mp.layers.Layer, model: str | None) -> list[LabelResult]:
    """Label one partition on a worker. `layer` has no connection, so it is picklable, as are the results."""
    requests = (mp.Request(review, system="Label this review.", output=Label) for review in reviews)
    with mp.LLM(layer, model) as llm:
        return list(llm.map(requests, concurrency=4))


def label_reviews(
    reviews: Sequence[str], layer: mp.layers.Layer, model: str | None = None
) -> list[LabelResult]:
    """Return one result for each review, in order."""
    partitions = [
        reviews[offset : offset + REVIEWS_PER_PARTITION]
        for offset in range(0, len(reviews), REVIEWS_PER_PARTITION)
    ]
    dask: Any = distributed  # Its classes have no annotations.
    # Each worker reads its keys from its own environment, which these local processes inherit.
    cluster = dask.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, dask.Client(cluster) as client:
        futures = client.map(label_partition, partitions, layer=layer, model=model, pure=False)
        return [result for partition in client.gather(futures) for result in partition]


def main() -> int:
    results = label_reviews(SAMPLE_REVIEWS, mp.layers.live(), sys.argv[1] if len(sys.argv) > 1 else None)
    for review, result in zip(SAMPLE_REVIEWS, results, strict=True):
        print(review, "->", result.unwrap().output if mp.is_successful(result) else result.failure())
    return 0 if all(map(mp.is_successful, results)) else 1


if __name__ == "__main__":
    sys.exit(main())
