#!/usr/bin/env bash
# Builds into dist/ one wheel for every Python from 3.10 on and every x86-64 Linux with glibc 2.28 or later. It needs
# micromamba and no root, and keeps conda-forge's compilers and libraries in ~/.cache/ckpt-wheel.
#
#   tools/wheel.sh [FOLDER]
set -euo pipefail
out=$(realpath --canonicalize-missing "${1:-$(dirname "$0")/../dist}")
cd "$(dirname "$0")/.."
if ! command -v micromamba >/dev/null; then
  echo "This needs micromamba: https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" >&2
  exit 3
fi

work=${XDG_CACHE_HOME:-$HOME/.cache}/ckpt-wheel
wheels=$PWD/build-wheel/wheels
create() { [[ -x $work/$1/bin/python ]] || micromamba create --yes --quiet --prefix "$work/$1" "${@:2}"; }
create 3.12 --file environment.yml
for version in 3.10 3.11; do create "$version" --channel conda-forge "python=$version" pip; done
inside() { micromamba run --prefix "$work/3.12" "$@"; }
inside python -m pip install --quiet --root-user-action=ignore auditwheel patchelf wheel

# Old systems have an old C++ library, so ours is linked in, and hidden from the one that PyTorch loads.
export SKBUILD_BUILD_DIR=build-wheel SKBUILD_CMAKE_DEFINE=CMAKE_UNITY_BUILD=ON
flags="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL"
rm -rf "$wheels"
for version in 3.10 3.11 3.12; do
  inside sh -c 'LDFLAGS="$LDFLAGS $0" exec "$@"' "$flags" \
    "$work/$version/bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$wheels" .
done

# nanobind has the stable ABI from 3.12 on. Python prefers a module of its own version, so the two older ones go beside it.
cd "$wheels"
inside wheel unpack --dest all ./*-abi3-*.whl
for wheel in ./*-cp31[01]-*.whl; do
  inside wheel unpack --dest one "$wheel"
  mv one/*/ckpt/_native.*.so all/*/ckpt/
done
rm ./*.whl
inside wheel pack all/*
inside wheel tags --remove --python-tag cp310 ./*.whl
inside auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir "$out" ./*.whl
