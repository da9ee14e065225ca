# The Debian and Ubuntu packages that the project needs, for the other scripts to source.
# shellcheck shell=bash disable=SC2034

library_packages=(libboost-dev libcli11-dev libcurl4-openssl-dev libdeflate-dev libexpected-dev libfmt-dev libhwy-dev
  libpcre2-dev libutf8proc-dev libxxhash-dev nlohmann-json3-dev)
build_packages=(g++ cmake ninja-build pkg-config libopenmpi-dev python3-dev python3-venv "${library_packages[@]}")
test_packages=(doctest-dev libz3-dev)

install_missing() {
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu, so nothing is installed. You need the equivalents of: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}
