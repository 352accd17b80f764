"""The record of a change that a transform made to a request."""

from attrs import frozen


@frozen(order=True)
class Change:
    """A change made to a request before sending. It never quotes message text.

    `rule` is the stable name of the transform, and `detail` describes what it changed or dropped.
    """

    rule: str
    detail: str
