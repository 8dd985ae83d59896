#!/usr/bin/env bash
# Installs the programs that tests drive: MinIO into .tools/, and Chromium and OpenMPI where apt may be used.
# A test whose program is still missing skips with a reason; in CI it fails.
set -euo pipefail
cd "$(dirname "$0")/.."

has() { command -v "$1" >/dev/null; }

if ! has minio && [ ! -x .tools/bin/minio ]; then
  if installer=$(command -v micromamba || command -v mamba || command -v conda); then
    "$installer" create --yes --quiet --prefix "$PWD/.tools" --override-channels \
      --channel conda-forge minio-server
  else
    echo "The S3 tests need minio or micromamba on PATH." >&2
  fi
fi

packages=()
has chromium || has chromium-browser || has google-chrome || packages+=(chromium fonts-dejavu-core)
has mpirun || packages+=(openmpi-bin)
if [ ${#packages[@]} -gt 0 ]; then
  if [ "$(id -u)" = 0 ] && has apt-get; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
  else
    echo "Some tests need these packages: ${packages[*]}" >&2
  fi
fi
