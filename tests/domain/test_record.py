"""`Record` behaves like the methods that attrs generates."""

import pytest
from attrs import field, frozen

from modelport.domain.record import Record


def define_record_class(base_class, **options):
    @frozen(**options)
    class ExampleRecord(base_class):
        name: object
        note: str = field(default="", eq=False)
        secret: str = field(default="key", repr=False)
        body: bytes = field(default=b"abc", repr=lambda body: f"<{len(body)} bytes>")

    return ExampleRecord


ATTRS_GENERATED_CLASS = define_record_class(object)
RECORD_SUBCLASS = define_record_class(Record, eq=False, repr=False)


@pytest.mark.parametrize("record_class", [ATTRS_GENERATED_CLASS, RECORD_SUBCLASS])
def test_equality_and_hash_use_compared_fields(record_class):
    assert record_class("a", "one") == record_class("a", "two")
    assert len({record_class("a", "one"), record_class("a", "two"), record_class("b")}) == 2
    assert record_class("a") != record_class("a", secret="other")
    assert record_class("a") != define_record_class(Record, eq=False, repr=False)("a")
    with pytest.raises(TypeError, match="unhashable"):
        hash(record_class([]))


@pytest.mark.parametrize("record_class", [ATTRS_GENERATED_CLASS, RECORD_SUBCLASS])
def test_repr_omits_secrets_and_cycles(record_class):
    record = record_class([])
    record.name.append(record)
    assert repr(record) == "ExampleRecord(name=[...], note='', body=<3 bytes>)"
