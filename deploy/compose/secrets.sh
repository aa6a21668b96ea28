#!/bin/sh
# usage: secrets.sh DIRECTORY [HOST...]
# Generates the secrets that are missing from DIRECTORY/server, DIRECTORY/client and
# DIRECTORY/grafana. Compose mounts each as a separate volume, so a service reads only its own.
# The certificate is valid for loopback and for each HOST, which is a DNS name or an IP address.
set -eu
umask 077
cd "$1"
shift
mkdir -p server client grafana
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT

# write_file PATH: writes standard input to PATH atomically, so an interruption leaves no partial file.
write_file() { cat >"$1.new" && mv "$1.new" "$1"; }

# ensure_random_secret PATH: writes a random secret to PATH, unless it already has one.
ensure_random_secret() {
  [ ! -s "$1" ] || return 0
  openssl rand -hex 24 >"$temp_directory/random"
  write_file "$1" <"$temp_directory/random"
  echo "Generated $1"
}

# create_certificate NAME [OPTION...]: writes NAME.key and NAME.crt. Options go to `openssl req`.
create_certificate() {
  name=$1
  shift
  openssl req -x509 -config /dev/null -days 825 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc \
    -keyout "$temp_directory/$name.key" -out "$temp_directory/$name.crt" "$@"
}

[ -s client/token ] || rm -f server/tokens
ensure_random_secret client/token
[ -s server/tokens ] || echo "default $(cat client/token)" | write_file server/tokens
ensure_random_secret grafana/password

alt_names=DNS:localhost,IP:127.0.0.1,IP:::1
for host in "$@"; do
  case $host in
    *:*) alt_names=$alt_names,IP:$host ;;
    *[!0-9.]*) alt_names=$alt_names,DNS:$host ;;
    *) alt_names=$alt_names,IP:$host ;;
  esac
done

# Renew the certificate if the hosts have changed, or if it expires within 30 days.
renewal_seconds=2592000
if ! { [ -s server/tls.key ] && [ -s client/ca.crt ] && grep -qsxF "$alt_names" server/names &&
  openssl x509 -in server/tls.crt -noout -checkend $renewal_seconds >/dev/null; }; then
  # The CA's key is deleted, so a client that trusts the CA trusts only this one certificate.
  create_certificate ca -subj "/CN=attnd CA" -addext basicConstraints=critical,CA:TRUE \
    -addext keyUsage=critical,keyCertSign
  create_certificate tls -subj /CN=attnd -CA "$temp_directory/ca.crt" -CAkey "$temp_directory/ca.key" \
    -addext extendedKeyUsage=serverAuth -addext "subjectAltName=$alt_names"
  rm -f server/names
  write_file server/tls.key <"$temp_directory/tls.key"
  write_file server/tls.crt <"$temp_directory/tls.crt"
  write_file client/ca.crt <"$temp_directory/ca.crt"
  echo "$alt_names" | write_file server/names
  echo "Generated a certificate for $alt_names, and client/ca.crt"
fi

# attnd's image runs as user 10001, and Grafana's as user 472.
if [ "$(id -u)" = 0 ]; then
  chown -R 10001:10001 server client
  chown -R 472:0 grafana
fi
