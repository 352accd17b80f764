"""Print the table of docs/context.md: the token estimate, divided by tiktoken's count.

    uv run --with tiktoken==0.14.0 --with sphinx==9.0.4 --with wtforms==3.3.2 --with botocore==1.45.12 \\
        scripts/measure_estimate.py

The samples are slices of the files of those packages, so the results vary slightly with their versions.
tiktoken downloads its two vocabularies, unless they are in `TIKTOKEN_CACHE_DIR`.
"""

import base64
import gettext
import json
import random
import statistics
import uuid
from collections import defaultdict
from importlib import metadata

import tiktoken

from modelport.domain.context.estimate import CL100K_VOCABULARY, O200K_VOCABULARY

VOCABULARY_BY_ENCODING = {"o200k_base": O200K_VOCABULARY, "cl100k_base": CL100K_VOCABULARY}
SAMPLE_LENGTH_CHARS = 1500
LOCALE_SAMPLE_LENGTH_CHARS = 700


def list_package_files(package, *suffixes):
    """Return the sorted files of `package` whose path ends with one of `suffixes`."""
    package_paths = sorted(metadata.files(package), key=str)
    return [path.locate() for path in package_paths if str(path).endswith(suffixes)]


def read_text(path):
    return path.read_text(encoding="utf-8")


def draw_samples(texts, sample_count, length_chars=SAMPLE_LENGTH_CHARS):
    """Return at most `sample_count` random slices of `length_chars` characters."""
    slices = [
        text[offset : offset + length_chars]
        for text in texts
        for offset in range(0, len(text) - length_chars + 1, length_chars)
    ]
    return random.Random(1).sample(slices, min(sample_count, len(slices)))


def sample_english_text():
    packages = ("tiktoken", "sphinx", "wtforms", "botocore")
    readmes = [metadata.metadata(name).get_payload() for name in packages]
    return draw_samples([*readmes, *map(read_text, list_package_files("botocore", "LICENSE.txt"))], 40)


def sample_code():
    python_sources = map(
        read_text, [*list_package_files("sphinx", ".py"), *list_package_files("botocore", ".py")]
    )
    javascript_sources = [
        read_text(path) for path in list_package_files("sphinx", ".js") if "locale" not in path.parts
    ]
    return draw_samples(python_sources, 100) + draw_samples(javascript_sources, 30)


def sample_json():
    indented_texts = [
        read_text(path) for path in list_package_files("botocore", "paginators-1.json", "waiters-2.json")
    ]
    compact_texts = [json.dumps(json.loads(text), separators=(",", ":")) for text in indented_texts]
    return draw_samples(indented_texts, 50) + draw_samples(compact_texts, 50)


def sample_translations():
    """Return three samples for each locale that has enough translated sentences with no markup."""
    sentences = defaultdict(list)
    for path in (*list_package_files("sphinx", ".mo"), *list_package_files("wtforms", ".mo")):
        with path.open("rb") as file:
            # gettext has no public API for listing a catalog.
            catalog = gettext.GNUTranslations(file)._catalog
        sentences[path.parents[1].name] += [
            text
            for source, text in catalog.items()
            if source and text != source and len(text) > 25 and not set(text) & set("%<")
        ]
    return [
        sample
        for texts in sentences.values()
        for sample in draw_samples([" ".join(texts)], 3, LOCALE_SAMPLE_LENGTH_CHARS)
    ]


def sample_random_strings():
    generator = random.Random(1)
    sample_factories = (
        lambda: base64.b64encode(generator.randbytes(900)).decode(),
        lambda: generator.randbytes(600).hex(),
        lambda: "\n".join(str(uuid.UUID(bytes=generator.randbytes(16))) for _ in range(30)),
        lambda: ",".join(f"{generator.uniform(0, 999):.2f}" for _ in range(180)),
    )
    return [make_sample() for make_sample in sample_factories for _ in range(5)]


def compute_estimate_ratios(texts, estimate_tokens, encoding):
    encode_text = tiktoken.get_encoding(encoding).encode_ordinary
    return [estimate_tokens(text) / len(encode_text(text)) for text in texts]


def format_percentiles(values):
    percentile_5, *_, percentile_95 = statistics.quantiles(values, n=20, method="inclusive")
    return f"{percentile_5:.2f}, {statistics.median(values):.2f}, {percentile_95:.2f}"


def main():
    samples_by_category = {
        "English: READMEs and a licence": sample_english_text(),
        "Python and JavaScript": sample_code(),
        "JSON, indented and compact": sample_json(),
        "Translations of Sphinx and WTForms": sample_translations(),
        "Random base64, hex, UUIDs and numbers": sample_random_strings(),
    }
    samples_by_category["All"] = all_samples = [
        text for texts in samples_by_category.values() for text in texts
    ]
    print(
        "| Text | Samples | `o200k_base`: 5th percentile, median, 95th | `cl100k_base` |\n|---|---|---|---|"
    )
    for name, texts in samples_by_category.items():
        cells = [
            format_percentiles(compute_estimate_ratios(texts, vocabulary.count_tokens, encoding))
            for encoding, vocabulary in VOCABULARY_BY_ENCODING.items()
        ]
        print(f"| {name} | {len(texts)} | {' | '.join(cells)} |")
    for name, estimate_tokens in (
        ("The estimate", O200K_VOCABULARY.count_tokens),
        ("Characters / 4", lambda text: len(text) / 4),
    ):
        ratios = compute_estimate_ratios(all_samples, estimate_tokens, "o200k_base")
        undercount_count = sum(ratio < 1 for ratio in ratios)
        print(
            f"\n{name} undercounts {undercount_count} samples under `o200k_base`; "
            f"the minimum ratio is {min(ratios):.2f}."
        )


if __name__ == "__main__":
    main()
