"""The deployment files, against Ray's schemas and our own settings. `make test-cluster` runs those that can run."""

from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

import shoal
from shoal.ops.cli.main import settings_from_flags

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["hosts", "aws", "gcp"])
def test_a_ray_up_file_is_valid_and_ends_by_serving_its_fleet(name):
    config = yaml.safe_load((ROOT / f"cluster/{name}.yaml").read_text())
    validate_config(prepare_config(config))
    assert config["head_start_ray_commands"][-1] == "shoal serve --config ~/fleet.yaml"
    settings = settings_from_flags({"config": ROOT / config["file_mounts"]["~/fleet.yaml"]})
    assert settings.detach and settings.wait_for_nodes


def kuberay_serve_config():
    _, service = yaml.safe_load_all((ROOT / "ops/kuberay.yaml").read_text())
    return service["spec"]["serveConfigV2"]


@pytest.mark.parametrize(
    "read", [(ROOT / "cluster/serve.yaml").read_text, kuberay_serve_config], ids=["serve", "kuberay"]
)
def test_a_serve_config_is_valid_and_builds(read):
    (app,) = ServeDeploySchema.model_validate(yaml.safe_load(read())).applications
    assert app.import_path == "shoal:build_app" and shoal.build_app(app.args)


@pytest.mark.parametrize(("args", "cause"), [({"port": 1}, "http_options"), ({"replcias": 1}, "did you mean")])
def test_the_builder_refuses_what_it_cannot_honour(args, cause):
    with pytest.raises(shoal.StartupError, match=cause):
        shoal.build_app({"model": "m"} | args)
