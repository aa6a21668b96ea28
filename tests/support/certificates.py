"""Creates TLS certificates for tests with the openssl program."""

from conftest import run_checked


def create_certificate(directory, name, alt_name="IP:127.0.0.1", issuer=None):
    """Writes NAME.crt and NAME.key. `issuer` names the signing certificate; None self-signs."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    command += f" -subj /CN={name} -addext subjectAltName={alt_name}"
    command += f" -keyout {name}.key -out {name}.crt"
    if issuer:
        command += f" -CA {issuer}.crt -CAkey {issuer}.key"
    run_checked(*command.split(), cwd=directory)
