"""The chart against a real Kubernetes API server. There is no kubelet, so no Pod runs."""

import base64
import json
import os
import re
import secrets
from contextlib import ExitStack, suppress

import pytest

from tests.deploy.chart import CHART, EVERYTHING, Refused, container_of, render, render_text, run, tool
from tests.stack import free_port, wait_until
from tests.stack.processes import Process

pytestmark = pytest.mark.timeout(300)

OUTSIDE = {
    "nats": {"enabled": False},
    "auth": {"mode": "none"},
    "externalNats": {
        "urls": ["tls://nats.example.com:4222"],
        "auth": "creds",
        "secret": "nats",
        "tls": {"secret": "nats-tls", "clientCertificate": True},
    },
}
# Stand-ins that make the kinds known. They check a resource's metadata, not its spec.
CUSTOM_KINDS = {
    "PodMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "ScaledObject": "keda.sh/v1alpha1",
}


class Cluster:
    def __init__(self, directory):
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(directory), "KUBECONFIG": str(directory / "config")}

    def kubectl(self, *words, stdin=""):
        return run(tool("kubectl"), "--namespace", "agents", *words, stdin=stdin, env=self.environment)

    def helm(self, *words, values=None):
        flags = [] if values is None else ["--values", "-"]
        return run(
            tool("helm"), "--namespace", "agents", *words, *flags, stdin=json.dumps(values), env=self.environment
        )

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "--output", "json"))

    def validate(self, manifests):
        strictly = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
        return self.kubectl("apply", *strictly, "--filename", "-", stdin=manifests)

    def accepts(self, *words, stdin=""):
        with suppress(Refused):
            return self.kubectl(*words, stdin=stdin)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory, token, port = tmp_path_factory.mktemp("cluster"), secrets.token_hex(16), free_port()
    clients, peers, url = (
        f"http://127.0.0.1:{free_port()}",
        f"http://127.0.0.1:{free_port()}",
        f"https://127.0.0.1:{port}",
    )
    run("openssl", "genrsa", "-out", directory / "accounts.key", "2048")
    (directory / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    config = {
        "clusters": [{"name": "it", "cluster": {"server": url, "certificate-authority": "certs/apiserver.crt"}}],
        "users": [{"name": "it", "user": {"token": token}}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "current-context": "it",
    }
    (directory / "config").write_text(json.dumps(config))
    commands = {
        "etcd": f"""--data-dir etcd --unsafe-no-fsync --listen-client-urls {clients} --advertise-client-urls {clients}
            --listen-peer-urls {peers} --initial-advertise-peer-urls {peers} --initial-cluster default={peers}""",
        "kube-apiserver": f"""--etcd-servers {clients} --bind-address 127.0.0.1 --advertise-address 127.0.0.1
            --secure-port {port} --endpoint-reconciler-type none --cert-dir certs --token-auth-file tokens.csv
            --authorization-mode RBAC --service-cluster-ip-range 10.0.0.0/24 --service-account-issuer {url}
            --service-account-key-file accounts.key --service-account-signing-key-file accounts.key""",
    }
    cluster = Cluster(directory)
    with ExitStack() as running:
        for name, flags in commands.items():
            running.callback(Process([tool(name), *flags.split()], directory / f"{name}.log", cluster.environment).kill)
        wait_until(lambda: cluster.accepts("get", "--raw", "/readyz"), 180, "the API server")
        cluster.kubectl("create", "namespace", "agents")
        restricted = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        cluster.kubectl("label", "namespace", "agents", *restricted)
        cluster.kubectl("create", "serviceaccount", "default")
        for kind, api in CUSTOM_KINDS.items():
            cluster.kubectl("create", "--filename", "-", stdin=json.dumps(definition_of(kind, *api.split("/"))))
        wait_until(lambda: cluster.accepts("wait", "--for", "condition=established", "crd", "--all"), 60)
        yield cluster


def definition_of(kind, group, version):
    plural, anything = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": anything}}}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": versions,
        },
    }


@pytest.mark.parametrize("values", [{}, EVERYTHING, OUTSIDE], ids=["defaults", "everything", "outside broker"])
def test_the_chart_passes_strict_validation_under_restricted_pod_security(cluster, values):
    accepted = cluster.validate(render_text(values))
    assert accepted.count("created (server dry run)") == len(render(values))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"imagePulPolicy": "Always"}, "unknown field"), ({"securityContext": {}}, "would violate PodSecurity")],
)
def test_that_validation_catches_a_typo_and_a_lax_container(cluster, change, complaint):
    deployment = render()["Deployment", "verifier"]
    container_of(deployment).update(change)
    with pytest.raises(Refused, match=complaint):
        cluster.validate(json.dumps(deployment))


def test_generated_secrets_outlive_upgrade_rollback_and_reinstall(cluster):
    def hosts():
        return sorted(re.findall(r"host-(\w+)", cluster.kubectl("get", "deployments", "--output", "name")))

    notes = cluster.helm("install", "live", CHART)
    keys = cluster.get("secret", "live-runbus")["data"]
    assert "kubectl -n agents get secret live-runbus -o jsonpath='{.data.api-keys}'" in notes
    assert len({value for value in keys.values() if len(base64.b64decode(value)) >= 32}) == len(keys)
    assert hosts() == ["demo"]

    cluster.helm("upgrade", "live", CHART, values=EVERYTHING)
    assert (hosts(), cluster.get("secret", "live-runbus")["data"]) == (["batch", "support"], keys)

    cluster.helm("rollback", "live", "1")
    assert (hosts(), cluster.get("secret", "live-runbus")["data"]) == (["demo"], keys)

    cluster.helm("uninstall", "live")
    assert hosts() == []
    cluster.helm("install", "live", CHART)
    assert cluster.get("secret", "live-runbus")["data"] == keys
