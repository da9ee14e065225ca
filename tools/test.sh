#!/usr/bin/env bash
# Builds everything and runs the tests. Those that need PyTorch or the reference data skip where these are absent.
#
#   tools/test.sh [ARGUMENTS FOR PYTEST]
#
# `-m slow` runs those with real models, many models, many ranks, long waits or llama.cpp, which are otherwise left to .ci/run.
# CKPT_PYTHON names a Python to use instead of one made in build/venv; it gets the tests' packages.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh
install_missing "${build_packages[@]}" "${test_packages[@]}"

python=${CKPT_PYTHON:-build/venv/bin/python}
[[ -n ${CKPT_PYTHON:-} || -x $python ]] || python3 -m venv build/venv
"$python" -m pip install --quiet --root-user-action=ignore -r tests/requirements.txt
tools/build.sh --tests -DCKPT_PYTHON_MODULE=ON -DPython_EXECUTABLE="$(realpath --no-symlinks "$python")"

ctest --test-dir build --parallel "$(nproc)" --output-on-failure
# CTest hides what a passing test says, and a skip must show.
grep -hiE 'skipped:|[1-9][0-9]* skipped' build/Testing/Temporary/LastTest.log || true
"$python" -m pytest -q -n auto --maxprocesses 4 -m 'not slow' "$@"
