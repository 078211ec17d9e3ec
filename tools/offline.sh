#!/bin/sh
# Runs a command in an empty network namespace, with libtpu's cloud metadata queries and telemetry off.
set -eu
[ "$(id -u)" = 0 ] && namespaces=-n || namespaces=-rn
if ! unshare $namespaces true; then
  echo "This needs 'unshare $namespaces', to keep libtpu off the network. Nothing was compiled." >&2
  exit 1
fi
TPU_LOG_DIR=$(mktemp -d)
trap 'rm -r "$TPU_LOG_DIR"' EXIT
export TPU_LOG_DIR JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 ENABLE_RUNTIME_UPTIME_TELEMETRY=0 ALLOW_MULTIPLE_LIBTPU_LOAD=1
# What libtpu would have asked for. The slice that is compiled for is named separately.
export TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_HOSTNAMES=localhost TPU_WORKER_ID=0
export TPU_CHIPS_PER_HOST_BOUNDS=2,2,1 TPU_HOST_BOUNDS=1,1,1
unshare $namespaces "$@"
