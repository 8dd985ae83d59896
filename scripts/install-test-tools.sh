#!/usr/bin/env bash
# Installs the programs that tests drive: MinIO, llama.cpp, Ollama, skopeo and an OCI registry into .tools/,
# and Chromium and OpenMPI where apt may be used.
# A test whose program is still missing skips with a reason; in CI it fails.
set -euo pipefail
cd "$(dirname "$0")/.."

has() { command -v "$1" >/dev/null || [ -x ".tools/bin/$1" ]; }

# from_conda_forge PROGRAM FOLDER PACKAGE
from_conda_forge() {
  has "$1" && return
  if installer=$(command -v micromamba || command -v mamba || command -v conda); then
    "$installer" create --yes --quiet --prefix "$PWD/$2" --override-channels --channel conda-forge "$3"
    mkdir -p .tools/bin
    [ -x ".tools/bin/$1" ] || ln -sf "$PWD/$2/bin/$1" .tools/bin/
  else
    echo "Some tests need $1 or micromamba on PATH." >&2
  fi
}

from_conda_forge minio .tools minio-server
# Each has a folder of its own: Ollama crashes if it finds llama.cpp's libraries beside its own.
from_conda_forge llama-server .tools/llama.cpp 'llama.cpp=*=cpu*'
from_conda_forge ollama .tools/ollama 'ollama=*=cpu*'
from_conda_forge skopeo .tools/skopeo skopeo

# The package is only unpacked, because installing it would start a registry on every interface.
if ! has docker-registry && has apt-get; then
  [ "$(id -u)" != 0 ] || apt-get update -qq
  mkdir -p .tools/docker-registry .tools/bin
  (cd .tools/docker-registry && apt-get download -qq docker-registry && dpkg -x ./*.deb .) &&
    ln -sf "$PWD/.tools/docker-registry/usr/bin/docker-registry" .tools/bin/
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
