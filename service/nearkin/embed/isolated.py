"""Run a model in a child process.

On macOS the wheels of FAISS and PyTorch each bundle an OpenMP runtime, and a process that loads both can
crash (faiss-wheels issue 73, PyTorch issue 149201). The child never imports FAISS.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from nearkin.embed.encoder import Encoder, summarize_error
from nearkin.errors import InputError, NearkinError
from nearkin.processes import JobCrashedError, JobProcess

_child_encoder: Encoder | None = None


def load_isolated(load: Callable[[], Encoder]) -> Encoder:
    """Call the picklable `load` in a child process, and return an encoder that forwards calls to it."""
    remote = _RemoteEncoder(load)
    recipe, device, batch_pixels, has_text_encoder = remote.call("describe", None)
    return Encoder(
        recipe,
        preprocess=partial(remote.call, "preprocess"),
        forward=partial(remote.call, "forward"),
        device=device,
        batch_pixels=batch_pixels,
        forward_text=partial(remote.call, "forward_text") if has_text_encoder else None,
    )


class _RemoteEncoder:
    """Sends one call at a time to the process that holds the model, and restarts it after a crash."""

    def __init__(self, load: Callable[[], Encoder]) -> None:
        self._load = load
        self._lock = threading.Lock()
        self._process = JobProcess("model")

    def call(self, method_name: str, argument: object) -> Any:
        with self._lock:
            if self._process.exit_code is not None:
                self._process = JobProcess("model")
            try:
                return self._process.call(partial(_call_in_child, self._load, method_name, argument))
            except BaseException as error:
                # After an interrupt, the next call would receive this call's reply.
                if isinstance(error, JobCrashedError) or not isinstance(error, NearkinError):
                    self._process.close()
                raise


def _call_in_child(load: Callable[[], Encoder], method_name: str, argument: object) -> object:
    global _child_encoder
    try:
        encoder = _child_encoder = _child_encoder or load()
        if method_name == "describe":
            return encoder.recipe, encoder.device, encoder.batch_pixels, encoder.forward_text is not None
        return getattr(encoder, method_name)(argument)
    except NearkinError:
        raise
    except Exception as error:  # The job runner would report a model's error as a crash, without its message.
        raise InputError(f"the model failed: {summarize_error(error)}") from error
