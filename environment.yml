# All that building ckpt needs, from conda-forge and without root. docs/install.md says how to use it.
name: ckpt
channels: [conda-forge, nodefaults]
dependencies:
  - gxx_linux-64=14
  - sysroot_linux-64=2.28
  - cmake
  - ninja
  - pkg-config
  - git
  - python=3.12
  - pip
  - cli11
  - cpp-expected
  - fmt
  - libboost-headers
  - libcurl>=8,<8.21 # later ones bring ICU, which no manylinux_2_28 wheel can carry
  - libdeflate
  - libhwy
  - libutf8proc
  - nlohmann_json
  - openmpi=4
  - pcre2
  - xxhash
