"""The checks that need no cluster, so that most mistakes end start-up at once."""

import contextlib
import fcntl
import os
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from shoal.actors.gateway.server.http import bind_listener
from shoal.actors.gateway.telemetry.observers import import_tracer
from shoal.actors.gateway.telemetry.request_log import check_log_writable
from shoal.api.frontend import Frontend
from shoal.cluster.exposure import open_port_warnings
from shoal.configs.errors import StartupError
from shoal.configs.layout import read_parallel_layout
from shoal.configs.settings import PREFILL_ROLES, ModelSettings, Settings, prefix_errors_with_model
from shoal.configs.stores import absolute_store_url, parse_store_urls
from shoal.engine.cache.stores.folder import make_store_folder
from shoal.kernels.devices import find_device
from shoal.models.config import ModelConfig, read_model_config
from shoal.models.shard import ModelShard
from shoal.models.spec import DecoderSpec
from shoal.models.speculation.config import MTP, read_draft_config


@contextlib.contextmanager
def preflight(settings: Settings, print_line: Callable[[str], None]) -> Iterator[Settings]:
    """Checks the models, and pins the settings so that every process finds the same files and port."""
    # A detached fleet may be listening on the port already.
    with bind_listener(settings.host, settings.port, reuse_port=settings.detach) as listener:
        family = listener.family
        address = listener.getsockname()
    if settings.grpc_port and not settings.ray_address:
        bind_listener("0.0.0.0", settings.grpc_port, flags="--grpc-port").close()
    if settings.request_log == "-":
        settings = replace(settings, request_log=_stdout_path())
    elif settings.request_log:
        settings = replace(settings, request_log=str(Path(settings.request_log).expanduser().absolute()))
    if settings.request_log:
        check_log_writable(settings.request_log)  # the first gateway is on this node
    if settings.otlp_traces_endpoint:
        import_tracer()
    if not settings.ray_address:
        _check_store_folders(settings)
    # Bound but not listening: the gateway can have the port, and Ray is not handed it as a free one meanwhile.
    with socket.socket(family) as holder:
        if not settings.detach:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(address)
        settings = replace(check_models(settings, print_line), port=address[1])
        for warning in open_port_warnings(settings, address[0]):
            print_line(warning)
        yield settings


def check_models(settings: Settings, print_line: Callable[[str], None]) -> Settings:
    """Checks each model, and returns the settings with absolute paths and pinned commits."""
    models = []
    for model in settings.models:
        print_line(f"{model.name}: finding its files")
        with prefix_errors_with_model(model.name):
            models.append(_check_model(model))
    state_dir = settings.state_dir and str(Path(settings.state_dir).expanduser().resolve())
    allowed = tuple(str(Path(folder).expanduser().absolute()) for folder in settings.allow_path)
    return replace(settings, models=tuple(models), state_dir=state_dir, allow_path=allowed)


def _stdout_path() -> str:
    """Returns a path by which other processes can open this one's stdout, and sets that to append."""
    fcntl.fcntl(1, fcntl.F_SETFL, fcntl.fcntl(1, fcntl.F_GETFL) | os.O_APPEND)
    return f"/proc/{os.getpid()}/fd/1"


def _check_store_folders(settings: Settings) -> None:
    """Raises StartupError if a KV store's folder cannot be made. A replica would only warn of that."""
    for tier in parse_store_urls(url for model in settings.models for url in model.kv_store):
        try:
            if tier.kind == "file":
                make_store_folder(tier.location)
        except OSError as error:
            raise StartupError(f"cannot keep KV pages in {tier.location}: {error.strerror}") from None


def _absolute_if_folder(source: str) -> str:
    """Returns a local folder's absolute path. Any other source is a hub name, or a folder on Ray's head."""
    folder = Path(source).expanduser()
    return str(folder.absolute()) if folder.is_dir() else source


def _resolve_file(path: str | None) -> str | None:
    return path and str(Path(path).expanduser().resolve())


def _absolute_code_source(source: str) -> str:
    where, _, name = source.rpartition(":")
    return f"{Path(where).expanduser().absolute()}:{name}" if where.endswith(".py") else source


def check_placement(model: ModelSettings, spec: DecoderSpec) -> None:
    """Raises StartupError if a model's device is unknown, or if it cannot be divided among its ranks."""
    if model.device != "auto":
        find_device(model.device)
    for pool in PREFILL_ROLES:
        layout = read_parallel_layout(model.for_pool(pool))
        if layout.world_size > 1 and sys.platform != "linux":
            raise StartupError("a replica of several ranks needs Linux")
        ModelShard(spec, layout, 0)


def check_checkpoint(model: ModelSettings) -> ModelConfig:
    """Returns a model's config. Raises StartupError for whatever shows without reading its weights."""
    model_config = read_model_config(model)
    check_placement(model, model_config.spec)
    Frontend(model, model_config)
    return model_config


def _check_model(model: ModelSettings) -> ModelSettings:
    """Raises StartupError if a model cannot be served, and returns its settings as any process can use them."""
    model_config = check_checkpoint(model)
    draft = read_draft_config(model, model_config)
    if draft and draft.kind != MTP:
        model = replace(model, speculative=_absolute_if_folder(model.speculative or ""))
    template = _resolve_file(model.chat_template)
    modules = tuple(f"{name}={_absolute_if_folder(source)}" for name, source in model.lora_sources.items())
    processors = tuple(f"{name}={_absolute_code_source(source)}" for name, source in model.processor_sources.items())
    model = replace(
        model, served_model_name=model.name, chat_template=template, lora_modules=modules, logits_processors=processors
    )
    model = replace(model, kv_store=tuple(map(absolute_store_url, model.kv_store)))
    model = replace(
        model, calibration=_resolve_file(model.calibration), sparse_calibration=_resolve_file(model.sparse_calibration)
    )
    if Path(model.model).expanduser().is_dir():
        return replace(model, model=str(model_config.folder))
    return replace(model, revision=model_config.folder.name)  # a snapshot or mirror is named for its revision
