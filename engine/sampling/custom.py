"""Loads the operator's custom logits processors. A request can only choose among them, by name."""

import hashlib
import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.engine.request import Request
from shoal.engine.sequence_parts import LogitsProcessor


class CustomLogitsProcessors:
    """The factories of the logits processors that the server was started with."""

    def __init__(self, config: EngineConfig) -> None:
        self._factories = {name: load_processor(name, source) for name, source in config.processor_sources.items()}

    def create_for_request(self, request: Request) -> list[tuple[str, LogitsProcessor]]:
        """Returns a new instance of each processor that the request names, with its name. Raises ValueError."""
        processors = []
        for name, arguments in request.logits_processors:
            if name not in self._factories:
                raise ValueError(f"there is no logits processor {name!r}")
            try:
                processors.append((name, self._factories[name](**json.loads(arguments))))
            except (Exception, SystemExit) as error:
                raise ValueError(f"the logits processor {name!r} refused its arguments: {error}") from None
        return processors


def load_processor(name: str, source: str) -> Callable[..., LogitsProcessor]:
    """Returns the class or function that makes a processor. A process imports its module or file only once."""
    location, _, attribute = source.rpartition(":")
    try:
        module = _import_file(Path(location)) if location.endswith(".py") else importlib.import_module(location)
    except (Exception, SystemExit) as error:
        raise StartupError(f"the logits processor {name!r} cannot be loaded from {location}: {error!r}") from None
    factory: Callable[..., LogitsProcessor] | None = getattr(module, attribute, None)
    if not callable(factory):
        raise StartupError(f"the logits processor {name!r}: {location} has no class or function {attribute!r}")
    return factory


def _import_file(path: Path) -> ModuleType:
    """Imports a Python file. The module's name covers the content, so an edited file is imported again."""
    source = path.read_bytes()
    name = f"shoal_processor_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))  # importlib would leave bytecode beside the file
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
