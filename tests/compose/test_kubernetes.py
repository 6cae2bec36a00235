"""The manifests that Kustomize builds from compose/kubernetes."""

import subprocess
from functools import cache
from importlib import import_module

import kubernetes_validate
import pytest
import yaml

from runtime.settings import load_settings
from scripts.stack.programs import install_conda_package
from tests.support.constants import REPOSITORY_ROOT

pytestmark = pytest.mark.tools

KUBERNETES_VERSION = "1.37"
# kubernetes-validate has no schemas for these custom resources.
PROMETHEUS_OPERATOR_API_VERSION = "monitoring.coreos.com/v1"
SETTINGS_CLASS_PATHS = {
    "consumer": "consumer.settings:ConsumerSettings",
    "relay": "relay.settings:RelaySettings",
    "api": "api.settings:ApiSettings",
    "tracker": "api.settings:TrackerSettings",
    "closer": "closer.settings:CloserSettings",
}


@cache
def build_manifests(directory_name):
    executable_path = install_conda_package("Kustomize", "kustomize>=5") / "bin/kustomize"
    output = subprocess.check_output(
        [executable_path, "build", REPOSITORY_ROOT / "compose/kubernetes" / directory_name]
    )
    return list(yaml.safe_load_all(output))


def list_resources(*kinds, directory_name="example"):
    return [resource for resource in build_manifests(directory_name) if resource["kind"] in kinds]


def get_resource(kind, process_name):
    (resource,) = [item for item in list_resources(kind) if item["metadata"]["name"] == f"user-activity-{process_name}"]
    return resource


def get_container(workload):
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    return container


@pytest.mark.parametrize("directory_name", ["base", "example"])
def test_manifests_match_strict_kubernetes_schemas(directory_name):
    resources = [
        item for item in build_manifests(directory_name) if item["apiVersion"] != PROMETHEUS_OPERATOR_API_VERSION
    ]
    assert resources
    for resource in resources:
        kubernetes_validate.validate(resource, KUBERNETES_VERSION, strict=True)


def test_base_has_only_required_processes():
    workloads = list_resources("Deployment", "Job", directory_name="base")
    names = {workload["metadata"]["name"].removeprefix("user-activity-") for workload in workloads}
    assert names == {"consumer", "relay", "api", "migrate"}


def test_every_pod_meets_restricted_pod_security_level():
    workloads = list_resources("Deployment", "Job")
    assert len(workloads) == len(SETTINGS_CLASS_PATHS) + 1
    for workload in workloads:
        pod = workload["spec"]["template"]["spec"]
        assert not {"hostNetwork", "hostPID", "hostIPC"} & set(pod)
        assert pod["securityContext"]["runAsNonRoot"] is True
        assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        assert [set(volume) for volume in pod["volumes"]] == [{"name", "secret"}]
        assert get_container(workload)["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        }


@pytest.mark.parametrize("process_name", SETTINGS_CLASS_PATHS)
def test_example_settings_are_valid_and_match_probed_port(process_name, monkeypatch, tmp_path):
    container = get_container(get_resource("Deployment", process_name))
    (config_map,) = list_resources("ConfigMap")
    assert container["envFrom"] == [{"configMapRef": {"name": config_map["metadata"]["name"]}}]
    environment = config_map["data"] | {item["name"]: item["value"] for item in container.get("env", ())}
    (mount,) = container["volumeMounts"]
    (tmp_path / "database-url").write_text("postgresql://postgres.example.com/activity\n")
    for name, value in environment.items():
        monkeypatch.setenv(name, value.replace(mount["mountPath"], str(tmp_path)))
    module_name, class_name = SETTINGS_CLASS_PATHS[process_name].split(":")

    settings = load_settings(getattr(import_module(module_name), class_name))

    assert {"name": "http", "containerPort": settings.port} in container["ports"]
    assert container["livenessProbe"]["httpGet"] == {"path": "/healthz", "port": "http"}
    assert container["readinessProbe"]["httpGet"] == {"path": "/healthz", "port": "http"}


def test_api_admits_only_favorites_and_monitoring():
    policy = get_resource("NetworkPolicy", "api")["spec"]
    pod_labels = get_resource("Deployment", "api")["spec"]["template"]["metadata"]["labels"]
    assert policy["podSelector"]["matchLabels"] == pod_labels
    (rule,) = policy["ingress"]
    namespaces = [peer["namespaceSelector"]["matchLabels"]["kubernetes.io/metadata.name"] for peer in rule["from"]]
    assert namespaces == ["favorites", "monitoring"]


def test_prometheus_rule_has_content_of_alerts_file():
    (prometheus_rule,) = list_resources("PrometheusRule")
    assert prometheus_rule["spec"] == yaml.safe_load((REPOSITORY_ROOT / "compose/alerts.yaml").read_text())
