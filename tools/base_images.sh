# shellcheck shell=bash disable=SC2154  # clean_root.sh sets $state_directory and defines run_buildah.
# Creates minimal Debian images from this machine's package mirror, so that no registry is needed.

# Prints the environment variables that this machine uses to reach packages and models.
print_network_variables() {
  env | grep -iE '^(HF_(ENDPOINT|HUB_.*(TIMEOUT|XET))|PIP_(.*INDEX_URL|CERT|.*TIMEOUT|TRUSTED_HOST)|(CONDA|MAMBA)_(CHANNEL_ALIAS|SSL_VERIFY)|SSL_CERT_FILE|[A-Z]+_CA_BUNDLE|(HTTPS?|NO)_PROXY)=' || true
}

# copy_network_settings DIRECTORY: copies this machine's certificates, mirrors and proxies into a root.
copy_network_settings() {
  local rootfs=$1 file files
  mapfile -t files < <(print_network_variables | cut -d= -f2- | grep '^/')
  for file in /etc/{pip.conf,conda/.condarc} /usr/local/share/ca-certificates/* "${files[@]}"; do
    [[ ! -f $file ]] || install -D -m 644 "$file" "$rootfs$file"
  done
  [[ ! -f ~/.config/pip/pip.conf ]] || install -D -m 644 ~/.config/pip/pip.conf "$rootfs/etc/xdg/pip/pip.conf"
  [[ ! -f ~/.condarc ]] || install -D -m 644 ~/.condarc "$rootfs/etc/conda/condarc"
  apt-config dump Acquire | sed -En '/^Acquire::(https?::|Check-)/Ip' >"$rootfs/etc/apt/apt.conf.d/99host"
  # Some networks reach conda-forge, but not micromamba's releases.
  if file=$(command -v micromamba); then install "$file" "$rootfs/usr/local/bin"; fi
}

# create_base_image TAG: creates the local image debian:TAG, unless it exists. TAG starts with the
# number of a Debian release.
create_base_image() {
  local image=debian:$1 rootfs=$state_directory/rootfs suite mirror container variables
  run_buildah inspect --type=image "$image" &>/dev/null && return
  case $1 in
    12*) suite=bookworm ;;
    13*) suite=trixie ;;
    *) fail "the image tag is $1; expected one of Debian 12 or 13" ;;
  esac
  log_info "Bootstrapping $image"
  # shellcheck disable=SC2016  # apt expands $(REPO_URI).
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
  rm -rf --one-file-system "$rootfs"
  mmdebstrap --quiet --variant=minbase "$suite" "$rootfs" ${mirror:+"$mirror"}
  # As in Debian's own images, installing a package starts no service.
  printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$rootfs/usr/sbin/policy-rc.d"
  copy_network_settings "$rootfs"
  mapfile -t variables < <(print_network_variables)
  container=$(run_buildah from scratch)
  run_buildah copy --quiet "$container" "$rootfs" /
  run_buildah config --env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    "${variables[@]/#/--env=}" "$container"
  run_buildah commit --quiet --rm "$container" "$image" >/dev/null
  rm -rf --one-file-system "$rootfs"
}
