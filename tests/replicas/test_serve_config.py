"""What a Serve config's `args` become. Nothing here starts Ray."""

from pathlib import Path

import pytest
import yaml
from ray import cloudpickle
from ray.serve.schema import ServeDeploySchema

from depthbatch.core.errors import ConfigError
from depthbatch.replicas.application import build

EXAMPLE = Path(__file__).parents[2] / "deploy/kuberay.yaml"


def replicas_in(args):
    return build(args)._bound_deployment.init_args[1]._bound_deployment


def test_the_example_scales_on_the_work_that_a_replica_can_seat():
    service, _ = yaml.safe_load_all(EXAMPLE.read_text())
    [application] = ServeDeploySchema(
        **yaml.safe_load(service["spec"]["serveConfigV2"])
    ).applications
    assert application.import_path == f"{build.__module__}:{build.__name__}"
    replicas = replicas_in(application.args)
    scaling = replicas._deployment_config.autoscaling_config
    assert (scaling.min_replicas, scaling.max_replicas) == (2, 8)
    assert scaling.target_ongoing_requests == 0.8 * 64
    assert replicas.ray_actor_options["num_cpus"] == 4


def test_no_secret_reaches_a_replica(monkeypatch):
    monkeypatch.setenv("DEPTHBATCH_API_KEY", "sesame-1")
    args = {"model": "a-model", "api_key": "sesame-2", "keys": {"k": {"secret": "sesame-3"}}}
    stored = cloudpickle.dumps(replicas_in(args).init_args)
    assert b"a-model" in stored and b"sesame" not in stored


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"model": None}, "needs a model"),
        ({"replica": 2}, "nearest valid one is 'replicas'"),
        ({"replicas": 0}, "replicas must be"),
        ({"replicas": 3, "max_replicas": 2}, "max_replicas must be"),
        ({"port": 1}, "port has no effect"),
    ],
)
def test_bad_args_are_named(args, cause):
    with pytest.raises(ConfigError, match=cause):
        build({"model": "a-model"} | args)
