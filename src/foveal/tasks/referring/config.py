"""The sentences of referring segmentation."""

from pydantic import Field

from foveal.settings import Settings


class ReferringConfig(Settings):
    """Referring segmentation, with task = referring."""

    text_length: int = Field(default=20, ge=3, le=512)
    """The most tokens of a sentence. A longer one is cut, and keeps its end token."""
