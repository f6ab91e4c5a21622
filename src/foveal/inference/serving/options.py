"""The settings of `foveal serve`."""

from pydantic import Field, PositiveInt

from foveal.config.options import InferenceOptions
from foveal.data.limits import IMAGE_BYTES, PIXELS
from foveal.settings import Settings


class ServerConfig(Settings):
    """The server."""

    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 lets other machines in."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on. 0 takes any free one."""
    top_k: PositiveInt = 5
    """How many of the likeliest labels to give."""
    unfamiliar: bool = False
    """Also say whether each image is unlike those that the model was trained on."""
    max_upload_mb: int = Field(default=32, ge=1, le=IMAGE_BYTES // 10**6)
    """The largest request, in megabytes."""
    max_megapixels: int = Field(default=64, ge=1, le=PIXELS // 10**6)
    """The largest image."""
    max_queue: PositiveInt = 256
    """The most requests that wait for the model. Further ones are told to try again."""


class ServeOptions(ServerConfig, InferenceOptions):
    pass
