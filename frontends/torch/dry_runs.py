"""Trying a reference in another process first, on sizes that its author never thought of and that may end a process."""

import io
import pickle
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import Any

import torch

from opsem.differential.running.pickling import Pickler
from opsem.frontends.torch import spare
from opsem.frontends.torch.calls import Form
from opsem.frontends.torch.widening import Widening, handed

_HUNG = 120.0
"""The seconds after which a try has hung."""
_SENT_WHOLE = 1 << 12
"""The elements of a float tensor that is worth sending. Whether a reference ends its process depends on sizes."""


class _Pickler(Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if not isinstance(thing, torch.Tensor):
            return super().reducer_override(thing)
        is_sent = not thing.is_meta and (thing.numel() <= _SENT_WHOLE or not thing.is_floating_point())
        return _tensor, (thing.detach().tolist() if is_sent else 1, tuple(thing.shape), thing.dtype)


def _tensor(values: Any, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    made = torch.tensor(values).to(dtype)
    return made.reshape(shape) if made.ndim else made.expand(shape)


class DryRunner:
    def __init__(self, function: Callable[..., Any], form: Form, dtypes: Mapping[str, torch.dtype]) -> None:
        self._reference = function, form, dtypes
        self._known: dict[tuple[Any, ...], bool] = {}

    @cached_property
    def _sent(self) -> bytes | None:
        try:
            _Pickler(stream := io.BytesIO()).dump(self._reference)
        except Exception:  # it holds a lock or a file, say, and so can only be run here
            return None
        return stream.getvalue()

    def survives(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the reference returns or raises for these."""
        sizes = tuple(getattr(value, "shape", value) for value in arguments.values())
        if self._sent is not None and sizes not in self._known:
            self._known[sizes] = spare.survives(_HUNG, _try, self._sent, arguments)
        return self._known.setdefault(sizes, True)


_received = lru_cache(maxsize=2)(pickle.loads)


def _try(sent: bytes, arguments: Mapping[str, Any]) -> None:
    try:
        function, form, dtypes = _received(sent)
        given = {name: handed(x, dtypes[name]) if name in dtypes else x for name, x in arguments.items()}
        with torch.no_grad(), Widening().running():
            args, keywords = form.filled(given)
            function(*args, **keywords)
    except Exception:  # the run that counts meets it too, and says what it is
        pass
