# Shared by ./run, tests/run and .ci/run, which set `root` to the checkout.

build_packages=(g++ cmake ninja-build pkg-config libboost-dev libcli11-dev libhwy-dev libonnx-dev libprotobuf-dev
  protobuf-compiler libspdlog-dev libyaml-cpp-dev libzip-dev zlib1g-dev nlohmann-json3-dev libopenmpi-dev openmpi-bin
  ocl-icd-opencl-dev libclblast-dev dataset-fashion-mnist)
test_packages=(libgtest-dev libgmock-dev python3-dev python3-venv iproute2 clang pocl-opencl-icd dpkg-dev file git)
sanitizer_packages=(libclang-rt-dev llvm)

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

# Activates build/venv, a Python environment with what the tests need.
use_test_environment() {
  local venv=$root/build/venv requirements=$root/tests/requirements.txt
  [[ -x $venv/bin/python3 ]] || python3 -m venv "$venv"
  if ! cmp -s "$requirements" "$venv/requirements.txt"; then
    echo "Installing the Python packages in tests/requirements.txt" >&2
    "$venv/bin/python3" -m pip install --quiet --disable-pip-version-check -r "$requirements" >&2
    cp "$requirements" "$venv/requirements.txt"
  fi
  export PATH=$venv/bin:$PATH
}
