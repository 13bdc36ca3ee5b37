"""The controller's hands: Ray Serve, and what Ray knows of the cluster. Every call here blocks.

Each replica is a Serve application of its own. Within one deployment Serve would pick its own victims, and
could neither keep a replica off a node nor give it other bundles than its fellows have.
"""

import contextlib
import logging
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray import serve
from ray._private.state import available_resources_per_node
from ray.exceptions import ActorDiedError
from ray.util.placement_group import PlacementGroup

from shoal.actors.contact import Handle
from shoal.actors.controller.resources import Plan, Resources, actor_options
from shoal.actors.replica import Replica
from shoal.configs.layout import read_layout

_SERVE_NAMESPACE = "serve"
_PREFILL = ".prefill"
_LEAVING_SECONDS = 120  # well over what a gateway takes to move a replica's requests


class Post(NamedTuple):
    """All that a replica's application is named for, so that a new controller can take it over."""

    model: str  # a tag
    revision: str
    id: str
    prefills: bool = False


@dataclass(frozen=True)
class Sighting:
    status: str  # Serve's
    message: str
    placed: bool | None  # whether its placement group has found room; None before there is one


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    resources: Resources


@dataclass(frozen=True)
class Survey:
    gateway: str | None  # the status of its application, if there is one
    posts: dict[Post, Sighting]
    nodes: list[Node]


def list_nodes() -> list[Node]:
    return [
        Node(node["NodeID"], node["NodeManagerAddress"], node["Resources"]) for node in ray.nodes() if node["Alive"]
    ]


def free_resources() -> dict[str, Resources]:
    free: dict[str, Resources] = available_resources_per_node()
    return free


class Deployer:
    def __init__(self, fleet: str, controller: Handle) -> None:
        """The fleet has the name of its gateway's application."""
        self._fleet, self._controller = fleet, controller
        self._pattern = re.compile(re.escape(fleet) + r"\.([0-9a-f]{8})" * 3 + f"({re.escape(_PREFILL)})?")
        logging.getLogger("ray.serve").setLevel(logging.WARNING)

    def survey(self) -> Survey:
        apps = _applications()
        own = {_post(match): app for name, app in apps.items() if (match := self._pattern.fullmatch(name))}
        groups = {} if all(app.status == "RUNNING" for app in own.values()) else self._groups()
        posts = {}
        for post, app in own.items():
            placed = any(group["state"] == "CREATED" for group in groups[post]) if post in groups else None
            message = "\n".join([app.message, *(deployment.message for deployment in app.deployments.values())])
            posts[post] = Sighting(app.status.value, message, app.status == "RUNNING" or placed)
        return Survey(apps[self._fleet].status.value if self._fleet in apps else None, posts, list_nodes())

    def start(self, posts: dict[Post, Plan], barred: frozenset[str]) -> bool:
        """Not once the gateway is going: deploying would bring back a Serve that has been shut down."""
        gateway = _applications().get(self._fleet)
        if gateway is None or gateway.status == "DELETING":
            return False
        targets = [
            serve.RunTarget(self._application(post, plan, barred), name=self._name(post), route_prefix=None)
            for post, plan in posts.items()
        ]
        serve.run_many(targets, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)
        return True

    def stop(self, post: Post, gracefully: bool) -> None:
        """Otherwise it goes at once, with its placement group and every rank in that, even one that is frozen."""
        serve.delete(self._name(post), _blocking=False)
        for group in [] if gracefully else self._groups().get(post, []):
            with contextlib.suppress(ValueError):  # Serve would wait out its grace for an actor that has not begun
                ray.kill(ray.get_actor(group["name"], _SERVE_NAMESPACE))
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group["placement_group_id"])))

    def stop_all(self) -> None:
        survey = self.survey()
        for post, sighting in survey.posts.items():
            self.stop(post, gracefully=sighting.status == "RUNNING")
        if (more := more_gateways(self._fleet)) in _applications():
            serve.delete(more, _blocking=False)

    def _name(self, post: Post) -> str:
        return ".".join([self._fleet, post.model, post.revision, post.id]) + _PREFILL * post.prefills

    def _groups(self) -> dict[Post, list[dict[str, Any]]]:
        """Serve names a placement group after its replica's actor, and that after its application."""
        groups: dict[Post, list[dict[str, Any]]] = {}
        for entry in ray.util.placement_group_table().values():
            if entry["state"] != "REMOVED" and (match := self._pattern.search(entry["name"])):
                groups.setdefault(_post(match), []).append(entry)
        return groups

    def _application(self, post: Post, plan: Plan, barred: frozenset[str]) -> serve.Application:
        model, needs = plan[0].for_pool(post.prefills), plan[1]
        options, ranks = actor_options(needs), read_layout(model).size
        elsewhere = {"ray.io/node-id": f"!in({','.join(sorted(barred))})"} if barred else {}
        deployment = serve.deployment(
            Replica,
            ray_actor_options=options,  # with no runtime_env, or Serve would not pass on the controller's
            placement_group_bundles=[needs] * ranks,
            placement_group_strategy="PACK",
            placement_group_bundle_label_selector=[elsewhere] * ranks,
            max_constructor_retry_count=1,  # the controller decides when and where to try again
            graceful_shutdown_wait_loop_s=0.01,  # Serve's own handles carry no request to wait for
            graceful_shutdown_timeout_s=_LEAVING_SECONDS,
        )
        return deployment.bind(post.id, post.prefills, model, options, self._controller)


def more_gateways(fleet: str) -> str:
    """The application of the gateways that may be on any node."""
    return f"{fleet}.gateways"


def _post(name: re.Match[str]) -> Post:
    return Post(name[1], name[2], name[3], bool(name[4]))


def _applications() -> dict[str, serve.schema.ApplicationStatusOverview]:
    try:
        return serve.status().applications
    except ActorDiedError:  # Serve has been shut down
        return {}
