# Shared by ./run, tests/run and .ci/run, which set `root` to the checkout.

build_packages=(g++ cmake ninja-build pkg-config libboost-dev libcli11-dev libhwy-dev libonnx-dev libprotobuf-dev
  protobuf-compiler libspdlog-dev libyaml-cpp-dev libzip-dev zlib1g-dev nlohmann-json3-dev libopenmpi-dev openmpi-bin
  ocl-icd-opencl-dev libclblast-dev libkissfft-dev libre2-dev libutf8proc-dev libturbojpeg0-dev libpng-dev libtiff-dev
  libwebp-dev libopenjp2-7-dev libpcre2-dev libxxhash-dev libcsv-dev libsndfile1-dev libsoxr-dev
  dataset-fashion-mnist)
test_packages=(libdnnl-dev libgtest-dev libgmock-dev python3-dev python3-venv iproute2 clang pocl-opencl-icd dpkg-dev file git)
sanitizer_packages=(libclang-rt-dev llvm)
ci_packages=(clang-format clang-tidy libomp-dev ccache)

# Installs those of the named Debian packages that are missing.
install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu; the build needs the equivalents of: $*" >&2
    return
  fi
  local installed missing=() as_root=()
  installed=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' "$@" 2>/dev/null || true)
  for package in "$@"; do
    grep -qxF "installed $package" <<<"$installed" || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing ${missing[*]}" >&2
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# Installs a list of requirements into build/venv, unless it has done so for the same list. Further
# arguments go to pip.
install_requirements() {
  local venv=$root/build/venv list=$root/tests/$1
  ! cmp -s "$list" "$venv/$1" || return 0
  echo "Installing the Python packages in tests/$1" >&2
  # Few of their modules are ever imported, and Python compiles those as it goes.
  "$venv/bin/python3" -m pip install --quiet --disable-pip-version-check --no-compile -r "$list" "${@:2}" >&2
  cp "$list" "$venv/$1"
}

# Activates build/venv, a Python environment with what the tests need, except PyTorch.
use_test_environment() {
  [[ -x $root/build/venv/bin/python3 ]] || python3 -m venv "$root/build/venv"
  install_requirements requirements.txt
  install_requirements requirements-apart.txt --no-deps --upgrade --target "$root/build/venv/apart"
  export PATH=$root/build/venv/bin:$PATH
  unset PYTHONDONTWRITEBYTECODE
}

install_torch() { install_requirements requirements-torch.txt; }

# Whether the tests that pytest's arguments name, or else all, may need PyTorch. A test_simd.py runs its neighbours.
needs_torch() {
  local argument places=()
  for argument in "$@"; do
    [[ ! -e ${argument%%::*} ]] || places+=("${argument%%::*}")
  done
  places=("${places[@]%/test_simd.py}")
  grep -rqE 'torch|transformers' --include='test_*.py' "${places[@]:-tests}"
}
