"""The Helm chart, applied to a real Kubernetes API server on loopback. No node runs its pods."""

import contextlib
import json
import os
import secrets
import shutil
import ssl
import subprocess
import urllib.request

import pytest
from conftest import ROOT, find_free_ports, run_checked, wait_until

KUBERNETES_BIN = ROOT / "build" / "kubernetes" / "bin"

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        not (KUBERNETES_BIN / "kube-apiserver").exists() or shutil.which("helm") is None,
        reason="kube-apiserver or helm is not installed; `./run test --long` installs them",
    ),
]


class ApiServer:
    """etcd and kube-apiserver, which run until `stack` is closed."""

    def __init__(self, directory, stack):
        self.directory, self.token, self.processes = directory, secrets.token_hex(), []
        etcd_url, peer_url, self.url = (
            f"{scheme}://127.0.0.1:{port}"
            for scheme, port in zip(["http", "http", "https"], find_free_ports(3), strict=True)
        )
        (directory / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out crt -subj /CN=api"
        run_checked(*command.split(), "-addext", "subjectAltName=IP:127.0.0.1", cwd=directory)
        context = ssl.create_default_context(cafile=directory / "crt")
        self.opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        self.start_program(
            stack,
            "etcd",
            f"--listen-client-urls={etcd_url}",
            f"--advertise-client-urls={etcd_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--unsafe-no-fsync",
        )
        self.start_program(
            stack,
            "kube-apiserver",
            f"--etcd-servers={etcd_url}",
            "--bind-address=127.0.0.1",
            f"--secure-port={self.url.rsplit(':', 1)[1]}",
            # The reconciler rejects a loopback address.
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--tls-cert-file=crt",
            "--tls-private-key-file=key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self.url}",
            "--service-account-key-file=key",
            "--service-account-signing-key-file=key",
            # No controller creates the default account that this plugin requires.
            "--disable-admission-plugins=ServiceAccount",
        )
        wait_until(self.is_ready, timeout=300)

    def start_program(self, stack, name, *flags):
        log = stack.enter_context((self.directory / f"{name}.log").open("w"))
        process = subprocess.Popen([KUBERNETES_BIN / name, *flags], cwd=self.directory, stderr=log)
        stack.enter_context(process)
        stack.callback(process.kill)
        self.processes.append(process)

    def is_ready(self):
        assert all(process.poll() is None for process in self.processes), self.directory
        with contextlib.suppress(OSError):
            return self.send_request("/readyz") == b"ok"
        return False

    def send_request(self, path, body=None):
        """Sends a POST if there is a `body`, and otherwise a GET. Returns the response's body."""
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers)
        with self.opener.open(request, timeout=60) as response:
            return response.read()

    def get_object(self, path):
        return json.loads(self.send_request(path))

    def run_helm(self, *arguments):
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.directory),
            "HELM_KUBEAPISERVER": self.url,
            "HELM_KUBETOKEN": self.token,
            "HELM_KUBECAFILE": str(self.directory / "crt"),
        }
        return run_checked("helm", *arguments, env=env)


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield ApiServer(tmp_path_factory.mktemp("kubernetes"), stack)


@pytest.mark.parametrize(
    ("namespace", "settings"),
    [
        ("cpu", []),
        ("gpu", ["gpu.resource=gpu.intel.com/i915", "gpu.groups={109}", "tls.clientCaSecret=ca"]),
    ],
)
def test_chart_installs_and_upgrades_under_restricted_pod_security(api_server, namespace, settings):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    api_server.send_request(
        "/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}}
    )
    release = ["a", ROOT / "deploy/helm/attnd", f"--namespace={namespace}"]
    release += [f"--set={setting}" for setting in ["image.repository=attnd", *settings]]
    core_path = f"/api/v1/namespaces/{namespace}"

    def read_secrets():
        paths = (f"{core_path}/secrets/a-attnd-{name}" for name in ("tls", "tokens"))
        return [api_server.get_object(path)["data"] for path in paths]

    api_server.run_helm("install", *release)
    initial_secrets = read_secrets()
    changes = "--set=cpus=2,replicas=3,extraEnv[0].name=A,extraEnv[0].value=b"
    api_server.run_helm("upgrade", *release, changes)
    assert read_secrets() == initial_secrets

    stateful_set = api_server.get_object(
        f"/apis/apps/v1/namespaces/{namespace}/statefulsets/a-attnd"
    )
    assert stateful_set["spec"]["replicas"] == 3
    # Pod security admission checks only pods. No controller runs here, so the test creates one.
    pod = stateful_set["spec"]["template"]
    pod["metadata"]["name"] = "a-attnd-0"
    created_pod = json.loads(
        api_server.send_request(f"{core_path}/pods?fieldValidation=Strict", pod)
    )
    (container,) = created_pod["spec"]["containers"]
    assert created_pod["status"]["qosClass"] == "Guaranteed"
    assert container["resources"]["requests"]["memory"] == "15Gi"
    assert "--threads=2" in container["args"]
    assert container["env"] == [{"name": "A", "value": "b"}]
