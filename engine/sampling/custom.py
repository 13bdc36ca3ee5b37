"""The operator's own logits processors. A request can only choose among them, by name."""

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
from shoal.engine.sequence import LogitsProcessor


class CustomLogitsProcessors:
    def __init__(self, config: EngineConfig) -> None:
        self._makers = {name: load_processor(name, source) for name, source in config.processor_sources.items()}

    def create_for_request(self, request: Request) -> list[tuple[str, LogitsProcessor]]:
        """Raises ValueError."""
        made = []
        for name, arguments in request.logits_processors:
            if name not in self._makers:
                raise ValueError(f"there is no logits processor {name!r}")
            try:
                made.append((name, self._makers[name](**json.loads(arguments))))
            except (Exception, SystemExit) as error:
                raise ValueError(f"the logits processor {name!r} refused its arguments: {error}") from None
        return made


def load_processor(name: str, source: str) -> Callable[..., LogitsProcessor]:
    """Returns the class or function that makes a processor. A process imports its module or file only once."""
    where, _, attribute = source.rpartition(":")
    try:
        module = _import_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise StartupError(f"the logits processor {name!r} cannot be loaded from {where}: {error!r}") from None
    maker: Callable[..., LogitsProcessor] | None = getattr(module, attribute, None)
    if not callable(maker):
        raise StartupError(f"the logits processor {name!r}: {where} has no class or function {attribute!r}")
    return maker


def _import_file(path: Path) -> ModuleType:
    """The module is named for the file's content too, so a file that has been edited is imported again."""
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
