"""The Dockerfile, compose.yaml and the Helm chart, tested without a container engine.

The tests render each configuration and run its commands with the programs in build/bin.
"""

import base64
import functools
import json
import os
import re
import shutil
import subprocess

import pytest
import yaml
from conftest import BIN, ROOT, find_free_ports, run_checked

import attnd
from attnd.vllm._settings import create_client

DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
# With this setting, the chart skips generating RSA keys, which is most of its rendering time.
EXISTING_TLS_SECRET = "tls.existingSecret=tls"


def requires_program(program):
    reason = f"{program} is not installed; `./run test` installs it"
    return pytest.mark.skipif(shutil.which(program) is None, reason=reason)


def get_dockerfile_command(instruction):
    """Returns the JSON argument list of an instruction such as ENTRYPOINT."""
    return json.loads(re.search(rf"^{instruction} .*?(\[.*\])$", DOCKERFILE, re.MULTILINE)[1])


def parse_flags(arguments):
    return dict(argument[2:].split("=", 1) for argument in arguments if argument.startswith("--"))


@functools.cache
def render_compose_services(*override_files):
    """Returns the resolved services by name. The result is cached, so do not modify it."""
    files = [f"--file={name}" for name in ["compose.yaml", *override_files]]
    command = ["docker-compose", f"--env-file={os.devnull}", "--profile=*", *files, "config"]
    env = {"PATH": os.environ["PATH"], "RENDER_GID": "109"}
    return yaml.safe_load(run_checked(*command, cwd=ROOT, env=env))["services"]


def render_chart(*settings):
    """Returns the Kubernetes objects of release "a" in namespace "ns", by (kind, name)."""
    options = [f"--set={setting}" for setting in ["image.repository=attnd", *settings]]
    chart = ROOT / "deploy/helm/attnd"
    text = run_checked("helm", "template", "a", chart, "--namespace=ns", *options)
    return {
        (manifest["kind"], manifest["metadata"]["name"]): manifest
        for manifest in yaml.safe_load_all(text)
    }


def get_pod_spec(objects):
    return objects["StatefulSet", "a-attnd"]["spec"]["template"]["spec"]


def generate_secrets(directory, *hosts):
    """Runs secrets.sh, and returns the contents of the files in `directory` by relative path."""
    directory.mkdir(exist_ok=True)
    run_checked("sh", ROOT / "deploy/compose/secrets.sh", directory, *hosts)
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def is_certificate_valid(ca, certificate, host, check="-verify_hostname"):
    command = ["openssl", "verify", "-x509_strict", "-CAfile", ca, check, host, certificate]
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.fixture
def localize(tmp_path):
    """A function that rewrites a container's command-line arguments to run on this host.

    Paths move under `tmp_path`, addresses become free loopback ports, and programs are build/bin's.
    """
    local_ports = dict(zip(["7411", "7412", "7413"], find_free_ports(3), strict=True))

    def rewrite_argument(text):
        text = re.sub(r"[\w.]+:(741\d)$", lambda match: f"127.0.0.1:{local_ports[match[1]]}", text)
        text = re.sub(r"(^|=)/secrets", rf"\1{tmp_path}/secrets", text)
        text = text.replace("=/run/attnd", f"={tmp_path}")
        return str(BIN / text) if text in ["attnd", "attnctl"] else text

    return lambda *arguments: [rewrite_argument(argument) for argument in arguments]


def assert_requires_tls_and_token(address, ca, token):
    attnd.connect(address, tls=str(ca), token=token).create_model("m", [attnd.Layer(2, 1, 16)])
    with pytest.raises(attnd.Error, match="token"):
        attnd.connect(address, tls=str(ca)).get_model("m")


def test_secrets_are_private_unique_and_preserved_by_rerun(tmp_path):
    secrets = generate_secrets(tmp_path / "a")
    assert not any((tmp_path / "a" / name).stat().st_mode & 0o077 for name in secrets)
    assert [name for name, text in secrets.items() if b"PRIVATE KEY" in text] == ["server/tls.key"]
    assert generate_secrets(tmp_path / "a") == secrets
    other_secrets = generate_secrets(tmp_path / "b")
    assert [name for name in secrets if secrets[name] == other_secrets[name]] == ["server/names"]
    assert len(secrets["grafana/password"]) > 32


def test_new_hosts_or_near_expiry_renew_only_certificate(tmp_path):
    ca, certificate = tmp_path / "client/ca.crt", tmp_path / "server/tls.crt"
    initial_secrets = generate_secrets(tmp_path)
    assert not is_certificate_valid(ca, certificate, "gpu.example")
    hosts = ["gpu.example", "192.0.2.1", "2001:db8::1"]
    generate_secrets(tmp_path, *hosts)
    assert is_certificate_valid(ca, certificate, hosts[0])
    assert all(is_certificate_valid(ca, certificate, ip, "-verify_ip") for ip in hosts[1:])

    options = ["-key", tmp_path / "server/tls.key", "-subj", "/CN=attnd", "-days", "7"]
    certificate.write_text(run_checked("openssl", "req", "-x509", *options))
    final_secrets = generate_secrets(tmp_path, *hosts)
    assert is_certificate_valid(ca, certificate, hosts[0])
    for name in ["client/token", "server/tokens", "grafana/password"]:
        assert final_secrets[name] == initial_secrets[name]


def test_docker_build_context_has_every_cmake_subdirectory():
    context_paths = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    subdirectories = re.findall(r"add_subdirectory\((\w+)", (ROOT / "CMakeLists.txt").read_text())
    assert set() < set(subdirectories) <= set(context_paths)
    assert all((ROOT / path).exists() for path in context_paths)


@requires_program("docker-compose")
@pytest.mark.parametrize("gpu", [None, "nvidia", "mesa"])
def test_compose_pins_images_publishes_on_loopback_and_isolates_secrets(gpu):
    services = render_compose_services(*([f"deploy/compose/gpu-{gpu}.yaml"] if gpu else []))
    assert services["attnd"]["environment"]["FLAGS_backend"] == ("vulkan" if gpu else "cpu")
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port.get("host_ip") for port in ports} == {"127.0.0.1"}
    secrets_by_service = {}
    for name, service in services.items():
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        for volume in service["volumes"]:
            assert volume["type"] == "volume" or os.path.exists(volume["source"])
            if volume["source"].endswith("-secrets") and name != "secrets":
                assert volume["read_only"]
                assert volume["target"] == "/secrets/" + volume["source"].removesuffix("-secrets")
                secrets_by_service.setdefault(name, []).append(volume["source"])
    assert secrets_by_service == {
        "attnd": ["server-secrets"],
        "load": ["client-secrets"],
        "vllm": ["client-secrets"],
        "grafana": ["grafana-secrets"],
    }


@pytest.fixture
def compose_services(start_server, localize, tmp_path):
    """Runs the commands of the `secrets` and `attnd` services. The fixture is all the services."""
    services = render_compose_services()
    assert services["secrets"]["command"][:3] == ["sh", "/secrets.sh", "/secrets"]
    generate_secrets(tmp_path / "secrets", *services["secrets"]["command"][3:])
    flags = localize(*get_dockerfile_command("ENTRYPOINT")[1:], *services["attnd"]["command"])
    start_server(*flags, env=os.environ | services["attnd"]["environment"])
    return services


@requires_program("docker-compose")
def test_compose_starts_secured_and_healthy_server(compose_services, localize, tmp_path):
    ca = tmp_path / "secrets/client/ca.crt"
    token = (tmp_path / "secrets/client/token").read_text().strip()
    assert_requires_tls_and_token(*localize("attnd:7411"), ca, token)
    run_checked(*localize(*get_dockerfile_command("HEALTHCHECK")))

    host = parse_flags(compose_services["load"]["entrypoint"])["server"].split(":")[0]
    assert is_certificate_valid(ca, tmp_path / "secrets/server/tls.crt", host)
    grafana_env = compose_services["grafana"]["environment"]
    (password_file,) = localize(grafana_env["GF_SECURITY_ADMIN_PASSWORD__FILE"])
    assert os.path.getsize(password_file) > 0


@requires_program("docker-compose")
def test_compose_load_profile_runs_over_shared_memory(compose_services, localize, tmp_path):
    service = compose_services["load"]
    command = [re.sub("^--duration=.*", "--duration=1s", text) for text in service["command"]]
    output = run_checked(*localize(*service["entrypoint"], *command))
    assert "decode-short" in output
    assert "prefill-chunk" in output
    assert (tmp_path / "memory.sock").is_socket()
    assert "transport  shared memory" in run_checked(*localize(*service["entrypoint"], "info"))


@requires_program("docker-compose")
def test_compose_vllm_profile_connects_over_shared_memory(compose_services, localize, monkeypatch):
    service = compose_services["vllm"]
    assert parse_flags(service["command"])["host"] == "127.0.0.1"
    for name, value in service["environment"].items():
        monkeypatch.setenv(name, *localize(value))
    client = create_client()
    client.create_model("m", [attnd.Layer(2, 1, 16)])
    assert client.shares_memory


@requires_program("helm")
def test_chart_starts_secured_server_that_its_probes_reach(start_server, localize, tmp_path):
    objects = render_chart("cacheGiB=1")
    pod = get_pod_spec(objects)
    (container,) = pod["containers"]

    def read_secret(name, key):
        return base64.b64decode(objects["Secret", name]["data"][key]).decode()

    # Write the files that Kubernetes would project into the pod's "secrets" volume.
    (mount,) = (mount for mount in container["volumeMounts"] if mount["name"] == "secrets")
    (volume,) = (volume for volume in pod["volumes"] if volume["name"] == "secrets")
    mount_directory = tmp_path / mount["mountPath"].lstrip("/")
    mount_directory.mkdir(parents=True)
    for secret in (source["secret"] for source in volume["projected"]["sources"]):
        for item in secret["items"]:
            (mount_directory / item["path"]).write_text(read_secret(secret["name"], item["key"]))
    ca = tmp_path / "ca.crt"
    ca.write_text(read_secret("a-attnd-tls", "ca.crt"))
    for host in ["a-attnd-3.a-attnd.ns.svc", "a-attnd.ns.svc"]:
        assert is_certificate_valid(ca, mount_directory / "tls.crt", host)

    server = start_server(*localize(*container["args"]))
    required_mebibytes = int(re.search(r"using at most (\d+)MiB", server.read_log())[1])
    limit_gibibytes = int(container["resources"]["limits"]["memory"].removesuffix("Gi"))
    assert required_mebibytes <= limit_gibibytes << 10
    token = read_secret("a-attnd-tokens", "token")
    assert_requires_tls_and_token(*localize("attnd:7411"), ca, token)
    for probe in ["startupProbe", "readinessProbe", "livenessProbe"]:
        address = f"0.0.0.0:{container[probe]['grpc']['port']}"
        assert parse_flags(container["args"])["health_listen"] == address
        run_checked(*localize("attnctl", f"--server={address}", "health"))
    other_objects = render_chart(EXISTING_TLS_SECRET)
    assert other_objects["Secret", "a-attnd-tokens"] != objects["Secret", "a-attnd-tokens"]


@requires_program("helm")
def test_chart_passes_extra_environment_variables():
    objects = render_chart(EXISTING_TLS_SECRET, "extraEnv[0].name=A", "extraEnv[0].value=b: c")
    (container,) = get_pod_spec(objects)["containers"]
    assert container["env"] == [{"name": "A", "value": "b: c"}]


@requires_program("helm")
def test_chart_uses_existing_secrets():
    objects = render_chart(
        "tls.existingSecret=x", "tokens.existingSecret=y", "tls.clientCaSecret=z"
    )
    assert {kind for kind, _ in objects} == {"StatefulSet", "Service", "PodDisruptionBudget"}
    pod = get_pod_spec(objects)
    secrets = [source["secret"] for source in pod["volumes"][-1]["projected"]["sources"]]
    assert [secret["name"] for secret in secrets] == ["x", "y", "z"]
    client_ca_path = parse_flags(pod["containers"][0]["args"])["tls_client_ca"]
    assert client_ca_path == "/secrets/server/" + secrets[2]["items"][0]["path"]


@requires_program("helm")
@pytest.mark.parametrize(
    ("settings", "backend", "limits"),
    [
        ([], "cpu", {"memory": "47Gi"}),
        (["queueGiB=4"], "cpu", {"memory": "54Gi"}),
        (["gpu.resource=amd.com/gpu"], "vulkan", {"memory": "7Gi", "amd.com/gpu": 1}),
        (
            ["gpu.resource=amd.com/gpu", "gpu.integrated=true"],
            "vulkan",
            {"memory": "47Gi", "amd.com/gpu": 1},
        ),
        (["gpu.resource=gpu.intel.com/xe"], "vulkan", {"memory": "47Gi", "gpu.intel.com/xe": 1}),
        (
            ["gpu.resource=gpu.intel.com/xe", "gpu.integrated=false"],
            "vulkan",
            {"memory": "7Gi", "gpu.intel.com/xe": 1},
        ),
    ],
)
def test_pod_limits_are_consistent_with_server_flags(settings, backend, limits):
    base_settings = [EXISTING_TLS_SECRET, "cacheGiB=40", "shutdownSeconds=90", "cpus=6"]
    pod = get_pod_spec(render_chart(*base_settings, *settings))
    (container,) = pod["containers"]
    expected_flags = {
        "backend": backend,
        "cache_size": "40GiB",
        "shutdown_timeout": "90s",
        "threads": "6",
    }
    assert expected_flags.items() <= parse_flags(container["args"]).items()
    assert container["resources"]["limits"] == limits | {"cpu": 6}
    assert pod["terminationGracePeriodSeconds"] > 91


@requires_program("helm")
def test_pod_memory_limit_includes_host_tier():
    objects = render_chart(EXISTING_TLS_SECRET, "hostCacheGiB=100", "gpu.resource=amd.com/gpu")
    (container,) = get_pod_spec(objects)["containers"]
    assert parse_flags(container["args"])["host_cache_size"] == "100GiB"
    assert container["resources"]["limits"]["memory"] == "108Gi"


@requires_program("helm")
@pytest.mark.parametrize(
    "setting", ["image.repository=", "cacheGiB=8Gi", "extraArgs={--cache_size=64GiB}"]
)
def test_chart_rejects_invalid_value(setting):
    with pytest.raises(AssertionError, match=setting.split("=")[0]):
        render_chart(setting)


@requires_program("helm")
def test_chart_selectors_match_labels_and_version_matches_project():
    objects = render_chart(EXISTING_TLS_SECRET, "serviceMonitor.enabled=true")
    pod_labels = objects["StatefulSet", "a-attnd"]["spec"]["template"]["metadata"]["labels"]
    service = objects["Service", "a-attnd"]
    monitor = objects["ServiceMonitor", "a-attnd"]["spec"]
    budget = objects["PodDisruptionBudget", "a-attnd"]["spec"]
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"].items() <= pod_labels.items()
    assert budget["selector"]["matchLabels"].items() <= pod_labels.items()
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["metadata"]["labels"][monitor["jobLabel"]] == "attnd"
    version = pod_labels["app.kubernetes.io/version"]
    assert f"project(attnd VERSION {version} " in (ROOT / "CMakeLists.txt").read_text()
