#!/usr/bin/env bash
# Cross-compiles the command for aarch64 on Debian. build-aarch64/emulated runs it under qemu-user.
# On an Arm machine itself, tools/build.sh is all that is needed.
#
#   tools/aarch64.sh [FURTHER TARGETS]
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh
install_missing cmake ninja-build pkg-config g++-aarch64-linux-gnu qemu-user

# Arm's libraries are only unpacked into a folder, so the system's own packages stay as they are.
root=$PWD/build-aarch64/root
if [[ ! -d $root ]]; then
  state=$PWD/build-aarch64/apt
  mkdir -p "$state"/{lists,archives}/partial "$root.new"
  touch "$state/status"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
    -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state" -o Debug::NoLocking=1)
  "${apt[@]}" update
  "${apt[@]}" install --yes --download-only --no-install-recommends libgomp1 "${library_packages[@]}" \
    "${test_packages[@]}"
  rm -f "$state"/archives/libc6-dev_*.deb # the compiler has its own, and the headers of the two do not mix
  for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$root.new"; done
  find "$root.new" -type l -lname '/*' -exec sh -c 'ln -sfnr "$0$(readlink "$1")" "$1"' "$root.new" {} \;
  rm -rf "$state"
  mv "$root.new" "$root"
fi

cmake -S . -B build-aarch64 -G Ninja --log-level=WARNING --no-warn-unused-cli --toolchain cmake/aarch64.cmake \
  -DCKPT_TESTS=ON -DCMAKE_UNITY_BUILD=ON
cmake --build build-aarch64 --parallel "$(nproc)" --target ckpt_command "$@"
printf '#!/bin/sh\nexec qemu-aarch64 -L "$(dirname "$0")/root" "$(dirname "$0")/ckpt" "$@"\n' >build-aarch64/emulated
chmod +x build-aarch64/emulated
