"""The installed Ray still has the private names that `ray_internals` relies on. No cluster is needed."""

import inspect

import ray
from ray import serve
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray.experimental import internal_kv
from ray.serve._private import constants
from ray.serve._private.client import ServeControllerClient
from ray.serve._private.common import DeploymentID, ReplicaID
from ray.serve._private.controller import ServeController
from ray.serve.context import _get_global_client

from shoal.actors import ray_internals
from shoal.actors.controller.actor import Controller
from shoal.actors.protocol.controller_api import ControllerClient


def test_rays_private_functions_take_the_arguments_that_they_are_given():
    inspect.signature(serve.delete).bind("app", _blocking=False)
    inspect.signature(internal_kv._internal_kv_get).bind("key", namespace="n")
    inspect.signature(internal_kv._internal_kv_put).bind("key", b"", namespace="n")
    inspect.signature(internal_kv._internal_kv_del).bind("key", del_by_prefix=True, namespace="n")
    inspect.signature(_get_global_client).bind()
    inspect.signature(ServeControllerClient.get_deployment_info).bind(None, "deployment", "app")
    inspect.signature(ServeControllerClient.get_serve_details).bind(None)
    inspect.signature(ServeController.delete_apps).bind(None, ["app"])
    inspect.signature(ray_internals.PythonGCThread.stop).bind(None)
    assert '"_temp_dir"' in inspect.getsource(inspect.unwrap(ray.init))
    assert hasattr(ray.remote(type("Actor", (), {})), "__ray_ready__")
    assert hasattr(ray.remote(type("Actor", (), {})), "__ray_call__")


def test_ray_and_serve_name_things_as_expected():
    assert list(ray_internals.HEAD_NODE_RESOURCES) == [HEAD_NODE_RESOURCE_NAME]
    assert ray_internals.SERVE_CONTROLLER_NAME == constants.SERVE_CONTROLLER_NAME
    assert ray_internals.SERVE_NAMESPACE == constants.SERVE_NAMESPACE
    deployment = DeploymentID("Replica", "fleet.a.b")
    assert ray_internals.app_of_replica_actor(ReplicaID("x", deployment).to_full_id_str()) == "fleet.a.b"
    title = f"ray::{deployment.to_replica_actor_class_name()}"
    assert title.startswith(ray_internals.replica_process_title_prefix("fleet.a.b"))


def test_the_controller_implements_every_call_of_its_interface():
    assert {name for name in vars(ControllerClient) if not name.startswith("_")} <= vars(Controller).keys()
