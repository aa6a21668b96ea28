#!/usr/bin/env bash
# Runs every linter, even after one fails. With --fix, first rewrites what formatters can.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

sources() { git ls-files --cached --others --exclude-standard -z "$@"; }

failed=()
check() {
  echo "==> $1"
  "${@:2}" || failed+=("$1")
}

format_cpp() { sources '*.cc' '*.h' '*.comp' '*.glsl' | xargs -0 clang-format-22 "$@"; }
# Lints each target's unity file, since parsing headers takes most of the time. kernel.cc has every
# branch on the instruction set, so the kernels' other files are linted for only one.
tidy_cpp() {
  local skipped='nanobind|_(messages|headers)[.]dir|(avx2|amx|amx_model)[.]dir/.*(storage|values)[.]cc'
  local commands=build/lint/selected/compile_commands.json
  mkdir -p "$(dirname "$commands")"
  jq --arg skipped "$skipped" 'map(select(.output | test($skipped) | not))' \
    build/lint/compile_commands.json >"$commands" || return
  jq --raw-output 'map(.file) + ["kernels/vulkan/driver/absent.cc"] | unique | reverse[]' "$commands" |
    xargs -d '\n' -n 1 -P "$(nproc)" clang-tidy-22 --quiet -p "$(dirname "$commands")" --config-file=.clang-tidy
} 2> >(grep -v 'warnings\? generated\.$' >&2)
check_shell() { sources '*.sh' run .ci/run deploy/systemd/attnd-generator | xargs -0 shellcheck --external-sources; }
check_compose() {
  local override compose=(docker-compose --profile '*' --file compose.yaml)
  "${compose[@]}" config --quiet || return
  for override in deploy/compose/gpu-*.yaml; do
    RENDER_GID=1 "${compose[@]}" --file "$override" config --quiet || return
  done
}
check_chart() {
  local chart=(deploy/helm/attnd --set image.repository=attnd)
  helm lint --quiet --strict "${chart[@]}" &&
    helm lint --quiet --strict "${chart[@]}" --set gpu.resource=nvidia.com/gpu,serviceMonitor.enabled=true
}

if [[ ${1:-} == --fix ]]; then
  format_cpp -i
  ruff check --quiet --fix-only
  ruff format --quiet
  buf format --write proto
fi

# mypy uses one core for a minute, so it runs beside the others.
mypy >build/lint/mypy.log 2>&1 &
mypy_pid=$!
report_mypy() {
  local status=0
  wait "$mypy_pid" || status=$?
  cat build/lint/mypy.log
  return "$status"
}

check clang-format format_cpp --dry-run --Werror
check ruff ruff check
check "ruff format" ruff format --check
check shellcheck check_shell
check hadolint hadolint Dockerfile deploy/vllm/Dockerfile
check "compose config" check_compose
check "helm lint" check_chart
check "buf lint" buf lint proto
check "buf format" buf format --diff --exit-code proto
check clang-tidy tidy_cpp
check mypy report_mypy

((${#failed[@]} == 0)) || {
  printf 'failed: %s\n' "${failed[@]}" >&2
  exit 1
}
