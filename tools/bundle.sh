#!/usr/bin/env bash
# Packs a build's programs with every library they load, the C library and its loader included, so
# that they run on any Linux of the same architecture. A machine whose own C library is as new uses
# that one, because its GPU driver's libraries may need it.
set -euo pipefail

build=$1
bundle=$build/bundle/attnd
rm -rf "$bundle"
mkdir -p "$bundle"/{bin,glibc,lib,libexec}
glibc_version=$(getconf GNU_LIBC_VERSION)

for program in "$build"/bin/*; do
  name=$(basename "$program")
  strip -o "$bundle/libexec/$name" "$program"
  ldd "$program" | grep -o '/[^ ]*' | xargs cp --dereference --update --target-directory="$bundle/lib"
  loader=$(basename "$(ldd "$program" | grep -o '/[^ ]*/ld-linux[^ ]*')")
  cat >"$bundle/bin/$name" <<TEXT
#!/bin/sh
top=\$(dirname "\$(readlink -f "\$0")")/..
if printf '%s\\n' "$glibc_version" "\$(getconf GNU_LIBC_VERSION 2>/dev/null)" | sort -CV; then
  export LD_LIBRARY_PATH="\$top/lib\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}"
  exec "\$top/libexec/$name" "\$@"
fi
exec "\$top/glibc/$loader" --library-path "\$top/glibc:\$top/lib" "\$top/libexec/$name" "\$@"
TEXT
done
strip --strip-debug "$bundle"/lib/libstdc++.so.6
find "$bundle/lib" -regextype egrep -regex '.*/(ld-linux.*|lib(c|dl|m|pthread|resolv|rt)[.]so.*)' \
  -exec mv --target-directory="$bundle/glibc" {} +

cat >"$bundle/test" <<'TEXT'
#!/bin/sh
set -e
for program in "$(dirname "$0")"/bin/*_test; do "$program" --gtest_brief=1; done
TEXT
cp "$(dirname "$0")/gpu.sh" "$bundle/gpu"
# The driver is the machine's own, but a bare one may lack the loader.
loader=$build/vulkan_test/lib/libvulkan.so.1
[[ ! -e $loader ]] || cp --dereference "$loader" "$bundle/lib"
chmod +x "$bundle"/bin/* "$bundle/test"

tar --create --gzip --file "$build/attnd-bundle.tar.gz" --directory "$build/bundle" attnd
echo "$build/attnd-bundle.tar.gz"
