"""The operator's own logits processors. A request can only choose among them, by name."""

import importlib
import json
import runpy
from collections.abc import Callable

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.engine.request import Request
from shoal.engine.sequence import Processor


class CustomProcessors:
    def __init__(self, config: EngineConfig) -> None:
        self._makers = {name: _load(name, source) for name, source in config.processor_sources.items()}

    def for_request(self, request: Request) -> list[tuple[str, Processor]]:
        """Raises ValueError."""
        made = []
        for name, arguments in request.processors:
            if name not in self._makers:
                raise ValueError(f"there is no logits processor {name!r}")
            try:
                made.append((name, self._makers[name](**json.loads(arguments))))
            except Exception as error:
                raise ValueError(f"the logits processor {name!r} refused its arguments: {error}") from None
        return made


def _load(name: str, source: str) -> Callable[..., Processor]:
    where, _, attribute = source.rpartition(":")
    try:
        names = runpy.run_path(where) if where.endswith(".py") else vars(importlib.import_module(where))
    except Exception as error:
        raise StartupError(f"the logits processor {name!r} cannot be loaded from {where}: {error!r}") from None
    maker: Callable[..., Processor] | None = names.get(attribute)
    if not callable(maker):
        raise StartupError(f"the logits processor {name!r}: {where} has no class or function {attribute!r}")
    return maker
