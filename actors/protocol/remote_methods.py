"""Static types for calls to Ray actors, and the look-up of a fleet's named actors.

An actor's handle is annotated with the actor's class, or with its interface. A type checker then checks the arguments
and the result of `handle.method.remote(...)`, and an editor can jump to the method. Ray's own `ray.method` and
`ActorProxy` work in the same way, but know no keyword or default arguments, and let any attribute pass.
"""

from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

import ray

FLEET_NAMESPACE = "shoal"  # Ray's namespace for the named actors of every fleet

P = ParamSpec("P")
R = TypeVar("R")


class RemoteMethod(Protocol[P, R]):
    """An actor's method, as it appears on the actor's handle."""

    def remote(self, *args: P.args, **kwargs: P.kwargs) -> "ray.ObjectRef[R]":
        """Submits the call, and returns a reference that can be awaited or given to `ray.get`."""


@overload
def remote_method(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]) -> RemoteMethod[P, R]: ...


@overload
def remote_method(method: Callable[Concatenate[Any, P], R]) -> RemoteMethod[P, R]: ...


def remote_method(method: Any) -> Any:
    """Marks a method that is called through its actor's handle. It changes only the method's static type."""
    return method


def find_actor(name: str, namespace: str = FLEET_NAMESPACE) -> Any:
    """Returns a named actor's handle, or None if there is none. An actor that is restarting keeps its name."""
    try:
        return ray.get_actor(name, namespace)
    except ValueError:
        return None


def kill_actor(handle: Any) -> None:
    """Kills an actor, so that Ray does not restart it."""
    ray.kill(handle)
