"""Runs the model on the main thread, and HTTP on another.

The main thread is the one that loaded the model, so the GPU and torch's thread pool are already
its own, and it is the one that Ctrl-C can interrupt.
"""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import count
from typing import Any

import torch
import uvicorn

from foveal.data.images.raster import limited_to
from foveal.engine.memory import cap_gpu_memory
from foveal.engine.signals import catching_signals
from foveal.errors import RunError, Stopped
from foveal.inference.predictor import Predictor
from foveal.inference.serving.app import create_app
from foveal.inference.serving.batcher import Batcher
from foveal.inference.serving.options import ServeOptions
from foveal.inference.serving.service import Service

_GRACE_SECONDS = 10


class Server:
    def __init__(self, predictor: Predictor[Any], options: ServeOptions) -> None:
        if (device := predictor.dist.device).type == "cuda":
            torch.cuda.set_device(device)
            cap_gpu_memory(device)
        self._service = service = Service(predictor, options)
        self._batcher = Batcher(
            service.answer, service.answer_error, predictor.serving_batch_size, options.max_queue
        )
        config = uvicorn.Config(
            create_app(service, self._batcher),
            # Not "auto", so that what else is installed changes nothing.
            loop="asyncio",
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        config.load()
        self._http = uvicorn.Server(config)

    def run(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        """Serves until a signal, and then answers the requests that it has. Raises Stopped."""
        http, service, signals = self._http, self._service, list[int]()
        thread = threading.Thread(target=http.run, args=([listener],), name="http", daemon=True)

        def stop(number: int) -> None:
            signals.append(number)
            http.should_exit = True

        def should_go_on() -> bool:
            if service.failure:
                http.should_exit = True
            return thread.is_alive()

        with (
            catching_signals(stop, force_quit=True),
            limited_to(service.options.max_megapixels * 10**6),
            _without_repeated_notices(),
        ):
            thread.start()
            try:
                on_ready()
                self._batcher.run(should_go_on)
            finally:
                http.should_exit = http.force_exit = True
                thread.join(timeout=1)
        if signals:
            raise Stopped(signals[0])
        raise RunError(f"The server has stopped working: {service.failure or 'see above'}")


@contextmanager
def _without_repeated_notices() -> Iterator[None]:
    """What `predict` says once for a command would be said for every batch."""
    tally = lru_cache(maxsize=256)(lambda _handler, _message: count())
    with ExitStack() as stack:
        for handler in logging.getLogger("foveal").handlers:

            def is_new(record: logging.LogRecord, handler: logging.Handler = handler) -> bool:
                is_error = record.levelno >= logging.ERROR
                return is_error or next(tally(handler, record.getMessage())) == 0

            handler.addFilter(is_new)
            stack.callback(handler.removeFilter, is_new)
        yield
