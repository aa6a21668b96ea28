#!/usr/bin/env bash
# usage: clean_root.sh image | packages | readme
# Checks the Dockerfile, the Debian package and the Python client, or the README's commands, in a
# minimal Debian. buildah runs the containers with chroot, so no container engine is needed.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
build=$root/build
state_directory=$build/clean-root
# shellcheck source=tools/setup.sh
source "$root/tools/setup.sh"
# shellcheck source=tools/base_images.sh
source "$root/tools/base_images.sh"

export BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker
buildah_command=(buildah --root "$state_directory/storage" --runroot "$state_directory/run")
run_buildah() { "${buildah_command[@]}" "$@"; }

# run_isolated [UNSHARE_OPTION...] CONTAINER COMMAND...: runs a command in a PID namespace, so that
# the processes that it starts end with it.
run_isolated() {
  local options=()
  while [[ $1 == --* ]]; do options+=("$1") && shift; done
  # shellcheck disable=SC2016  # The inner shell expands "$@".
  unshare --pid --fork --kill-child --mount-proc "${options[@]}" sh -c 'ip link set lo up && "$@"' sh \
    "${buildah_command[@]}" run "$1" -- "${@:2}"
}

# print_image_setting FILTER: prints a list from the image's configuration, quoted for the shell.
print_image_setting() {
  run_buildah inspect --type=image attnd | jq --raw-output ".Docker.config | $1 // [] | @sh"
}

check_image() {
  local tag user health_check start_command container
  while read -r tag; do create_base_image "$tag"; done < <(sed -n 's/^FROM debian:\([^ ]*\).*/\1/p' "$root/Dockerfile")
  run_buildah build --pull=never --tag=attnd "$root"
  user=$(print_image_setting '[.User]')
  [[ ! $user =~ ^\'(0|root)?[:\'] ]] || fail "the image runs as root"
  health_check=$(print_image_setting '.Healthcheck.Test[1:]')
  [[ $health_check ]] || fail "the image has no health check"
  start_command=$(print_image_setting '.Entrypoint + .Cmd')
  container=$(run_buildah from --pull=never attnd)
  run_buildah run --user=0:0 "$container" -- sh -c 'mkdir /secrets && sh -s /secrets attnd' \
    <"$root/deploy/compose/secrets.sh"

  log_info "Starting $start_command as $user"
  # The image listens on every address, so it gets a network that has only loopback.
  run_isolated --net "$container" bash -eu <<TEXT
if $health_check 2>/dev/null; then echo "The health check passed with no server" >&2; exit 1; fi
$start_command --cache_size=1GiB &
until $health_check; do kill -0 \$!; ((SECONDS < 120)); sleep 1; done
attnctl --tls_ca=/secrets/client/ca.crt --token_file=/secrets/client/token verify
kill \$!
wait \$!
TEXT
  log_info "The image's steps, command and health check work"
}

# create_container RELEASE: prints the name of a new container whose /tmp/attnd.bundle holds HEAD.
create_container() {
  local container
  create_base_image "$1" >&2
  container=$(run_buildah from --pull=never "debian:$1")
  git -C "$root" bundle create --quiet "$state_directory/attnd.bundle" HEAD
  run_buildah copy --quiet --chmod=644 "$container" "$state_directory/attnd.bundle" /tmp/
  echo "$container"
}

# Installs the outputs of `./run package` and `./run wheel`, so it uses this machine's Debian release.
check_packages() {
  local container packages=("$root"/build/attnd_*.deb "$root"/dist/attnd-*.whl)
  [[ -f ${packages[0]} && -f ${packages[-1]} ]] || fail "first run ./run package and ./run wheel"
  container=$(create_container "$(cut -d. -f1 /etc/debian_version)")
  run_buildah copy --quiet "$container" "${packages[@]}" /tmp/
  run_buildah copy --quiet "$container" "$root/examples" /tmp/examples
  run_buildah config --workingdir=/tmp "$container"
  run_isolated "$container" bash -euxs "${build_packages[@]}" <"$root/tools/check_packages.sh"
  log_info "The package, the wheel and pip's own build run the examples"
}

check_readme() {
  local container commands
  commands=$(awk '/^```/ && inside { exit } inside; /^```sh/ { inside = 1 }' "$root/README.md")
  [[ $commands == *./run* ]] || fail "the README's first sh block has no ./run command"
  container=$(create_container 12)
  run_isolated "$container" sh -ec '
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends ca-certificates git sudo >/dev/null
    useradd --create-home user
    echo "user ALL=(ALL) NOPASSWD: ALL" >/etc/sudoers.d/user'
  run_buildah config --user=user:user --workingdir=/home/user --env=HOME=/home/user "$container"
  run_isolated "$container" bash -exc "
    git -c advice.detachedHead=false clone --quiet /tmp/attnd.bundle attnd
    cd attnd
    $commands"
  log_info "The README's commands work"
}

case $* in
  image | packages | readme) ;;
  *) fail "clean-root takes: image | packages | readme" ;;
esac
install_system_packages buildah debian-archive-keyring git iproute2 jq mmdebstrap
((EUID == 0)) || exec sudo --preserve-env "$0" "$@"
mkdir -p "$state_directory"
trap 'run_buildah rm --all >/dev/null' EXIT
"check_$1"
