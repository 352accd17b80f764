"""Provider limits on images. Placeholder text replaces an image that exceeds one, so the request is valid."""

from typing import Final

from attrs import evolve

from ..changes import Change
from ..messages import File, Message, Text, ToolResultMessage, UserMessage
from ..wire.dialect import Dialect
from ..wire.fields import find_breakpoint
lazy from ..context.media import read_image_dimensions

# Above this image count, `Dialect.max_pixels_with_many_images` applies.
_IMAGE_COUNT_THRESHOLD: Final = 20
_OMITTED_IMAGE_PLACEHOLDER: Final = "[An earlier image is omitted, because the request has too many images.]"
_OMIT_OLD_IMAGES_CHANGE: Final = Change(
    "omit-old-images", "The oldest images were replaced by placeholder text, to meet the image count limit."
)


def read_longest_edge(image_data: bytes | str) -> int:
    """Return the larger of a PNG, GIF, JPEG or WebP image's width and height in pixels, or 0 if unknown."""
    return max(read_image_dimensions(image_data), default=0) if isinstance(image_data, bytes) else 0


def get_image_size_error(file: File, dialect: Dialect) -> str | None:
    """Return which size limit of `dialect` the image `file` exceeds, or `None`."""
    if (max_bytes := dialect.max_image_bytes) and isinstance(file.data, bytes) and len(file.data) > max_bytes:
        return (
            f"it has {len(file.data)} bytes and this provider's limit is {max_bytes}, "
            "so it must be compressed"
        )
    if (max_pixels := dialect.max_image_pixels) and (
        edge_pixels := read_longest_edge(file.data)
    ) > max_pixels:
        return (
            f"its longest edge is {edge_pixels} pixels and this provider's limit is {max_pixels}, "
            "so it must be resized"
        )
    return None


def limit_image_count(
    messages: tuple[Message, ...], dialect: Dialect, changes: list[Change]
) -> tuple[Message, ...]:
    """Return `messages` with the oldest images replaced by text, if they exceed `dialect`'s count limits."""
    images = [
        (message_index, part_index, part)
        for message_index, message in enumerate(messages)
        if type(message) is UserMessage or type(message) is ToolResultMessage
        for part_index, part in enumerate(message.parts)
        if type(part) is File and part.modality == "image" and not get_image_size_error(part, dialect)
    ]
    if not images:
        return messages
    retained_images = _keep_newest_images(images, dialect.max_images)
    if (max_pixels := dialect.max_pixels_with_many_images) and len(retained_images) > _IMAGE_COUNT_THRESHOLD:
        small_images = [image for image in retained_images if read_longest_edge(image[2].data) <= max_pixels]
        has_recent_large_image = (
            small_images[-_IMAGE_COUNT_THRESHOLD:] != retained_images[-_IMAGE_COUNT_THRESHOLD:]
        )
        retained_images = (
            _keep_newest_images(retained_images, _IMAGE_COUNT_THRESHOLD)
            if has_recent_large_image
            else small_images
        )
    if len(retained_images) == len(images):
        return messages
    changes.append(_OMIT_OLD_IMAGES_CHANGE)
    omitted_indexes = {image[:2] for image in images} - {image[:2] for image in retained_images}
    limited_messages = list(messages)
    for index in {message_index for message_index, _ in omitted_indexes}:
        message = messages[index]
        assert isinstance(message, (UserMessage, ToolResultMessage))
        parts = [
            Text(_OMITTED_IMAGE_PLACEHOLDER, cache=find_breakpoint((part,)))
            if (index, part_index) in omitted_indexes
            else part
            for part_index, part in enumerate(message.parts)
        ]
        limited_messages[index] = evolve(message, parts=parts)
    return tuple(limited_messages)


def _keep_newest_images[T](images: list[T], max_count: int) -> list[T]:
    """Return at most the last `max_count` images. Dropping in batches preserves the cached prefix."""
    if not max_count or len(images) <= max_count:
        return images
    batch_size = max(1, max_count // 5)
    return images[-((max_count - len(images)) // batch_size) * batch_size :]
