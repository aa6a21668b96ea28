#!/usr/bin/env bash
# usage: gpu.sh [PROGRAM_DIRECTORY]
# Checks the Vulkan backend on this machine's best device, and then times it.
set -euo pipefail
bin=${1:-$(dirname "$(readlink -f "$0")")/bin}

devices=$("$bin/attnctl" devices)
echo "$devices"
[[ $devices == 0* ]] || exit 1

export ATTND_LONG_TESTS=1
# Drivers compile on one core, and there are some hundreds of pipelines.
shards=4
pids=()
for ((shard = 0; shard < shards; ++shard)); do
  GTEST_TOTAL_SHARDS=$shards GTEST_SHARD_INDEX=$shard \
    "$bin/conformance_test" --gtest_brief=1 --gtest_filter='*vulkan*:*LongContext*' &
  pids+=($!)
done
status=0
for pid in "${pids[@]}"; do wait "$pid" || status=1; done
"$bin/kernels_test" --gtest_brief=1 --gtest_filter='Vulkan*' || status=1

if [[ ${devices%%$'\n'*} == *": software,"* ]]; then
  echo "A software device would take hours over the workloads, so they are not timed."
  exit "$status"
fi
# The roofline columns are left out: a buffer copy is far slower than a shader's reads on NVIDIA.
"$bin/attnd_bench" --backend=vulkan --rounds=3 \
  decode-batch,sequences=64 \
  decode-long,cached=131072 \
  decode-short,cached=2048 \
  decode-batch,sequences=64,cached=16384,window=1024 \
  decode-batch,sequences=64,cached=1024,first_cached=65536 \
  decode-batch,sequences=32,cached=8192,new=4 \
  decode-int8,sequences=64 \
  decode-int4,sequences=64 \
  shared-prefix,sequences=64,cached=16640,shared=16384 \
  mla-128,sequences=64 \
  mla-16,sequences=64 \
  mla-128,sequences=32,new=2,window=1024 \
  prefill-2k,new=4096 \
  prefill-2k,new=16384 \
  prefill-window,new=16384,window=1024 \
  prefill-chunk,cached=7680,new=512 | cut -f 1-3,8
exit "$status"
