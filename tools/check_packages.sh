# shellcheck shell=bash
# Runs in a clean Debian root, in the directory where clean_root.sh has put the packages, the examples
# and the repository. The arguments are the system packages that a build needs.

install_packages() { apt-get install -y -qq --no-install-recommends "$@" >/dev/null </dev/null; }

apt-get update -qq
install_packages ./attnd_*.deb ca-certificates python3-venv
attnd --listen=127.0.0.1:0 --metrics_listen=127.0.0.1:0 --cache_size=1GiB 2>server.log &
timeout 60 sh -c 'until grep -q "listening on" server.log; do sleep 0.1; done'
server=$(sed -n 's/.*listening on //p' server.log)
metrics=$(sed -n 's/.*metrics on //p' server.log)
attnctl --server="$server" verify

generate_text() { venv/bin/python examples/generate.py --server="$server" --metrics="$metrics" --tokens=16; }

# No compiler is installed yet.
python3 -m venv venv
venv/bin/pip install --quiet --no-compile "$(echo ./attnd-*.whl)[transformers]"
generate_text

# The release's own compiler and CMake, which are older than those that built the library.
install_packages cmake g++ make libabsl-dev libgrpc++-dev libprotobuf-dev libssl-dev
cat >examples/CMakeLists.txt <<'TEXT'
cmake_minimum_required(VERSION 3.25)
project(frontend CXX)
find_package(attnd REQUIRED)
add_executable(frontend decode.cc)
target_link_libraries(frontend PRIVATE attnd::client)
TEXT
cmake -S examples -B frontend
cmake --build frontend
frontend/frontend "$server"

install_packages git python3-dev "$@"
git -c advice.detachedHead=false clone --quiet attnd.bundle repository
venv/bin/pip uninstall --quiet --yes attnd
venv/bin/pip install --quiet "git+file://$PWD/repository"
generate_text
