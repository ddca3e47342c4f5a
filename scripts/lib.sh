# shellcheck shell=bash
# What the scripts share. Everything here talks on stderr, since stdout belongs to memprobe's report.

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
build=$root/build
cache=${XDG_CACHE_HOME:-${HOME:-$build}/.cache}/memprobe

say() { printf 'memprobe: %s\n' "$*" >&2; }

die() {
  say "$@"
  exit 3
}

# Prints those of the Debian packages that are not installed. Elsewhere it prints none, and CMake says what it misses.
missing_packages() {
  command -v dpkg-query >/dev/null || return 0
  local package
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || echo "$package"
  done
}

need_packages() {
  local missing
  mapfile -t missing < <(missing_packages "$@")
  ((${#missing[@]})) || return 0
  (($(id -u) == 0)) || die "install these packages, then run this again: sudo apt-get install ${missing[*]}"
  say "installing ${missing[*]}"
  { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"; } \
    </dev/null >&2 || die "could not install ${missing[*]}"
}

# shellcheck disable=SC2034
allocator_packages=(libjemalloc2 libmimalloc2.0 libtcmalloc-minimal4)
build_packages=(g++ cmake make pkg-config libcli11-dev nlohmann-json3-dev libfmt-dev libdw-dev libbz2-dev libpugixml-dev
  libiberty-dev libprotozero-dev zlib1g-dev libxxhash-dev valgrind)
# shellcheck disable=SC2034
test_packages=(libgtest-dev libgmock-dev librapidcheck-dev python3-dev
  jq zsh fish mandoc systemd dpkg-dev file bubblewrap gdb)

# build_memprobe TARGET [CMAKE_OPTION...]
build_memprobe() {
  local target=$1
  shift
  mkdir -p "$build" || die "cannot write to $build"
  (
    flock 9
    need_packages "${build_packages[@]}"
    touch "$build/.building"
    local generator=()
    if [[ ! -e $build/CMakeCache.txt ]] && command -v ninja >/dev/null; then generator=(-G Ninja); fi
    # Without the CUDA Toolkit, cuda.h comes from NVIDIA's small runtime wheel. Only --device cuda needs it.
    if [[ ! -e ${CUDA_HOME:-/usr/local/cuda}/include/cuda.h && ! -e /usr/include/cuda.h ]]; then
      if (python_env cuda-headers --no-deps nvidia-cuda-runtime==13.0.96); then
        set -- "$@" "-DMEMPROBE_CUDA_WHEEL=$(echo "$cache"/cuda-headers/lib/python3*/site-packages/nvidia/cu13)"
      else
        say "going on without CUDA's headers"
      fi
    fi
    if ! cmake -S "$root" -B "$build" "${generator[@]}" "$@" >&2 || ! cmake --build "$build" --target "$target" -j "$(nproc)" >&2; then
      die "the build failed"
    fi
    mv "$build/.building" "$build/.built"
  ) 9>"$build/.lock" </dev/null
}

# python_env NAME PIP_ARGUMENT... makes the virtual environment $cache/NAME, which every checkout shares.
python_env() {
  local env=$cache/$1
  shift
  has_python_env "$env" "$@" && return 0
  python3 -c 'import ensurepip' 2>/dev/null || need_packages python3 python3-venv
  mkdir -p "$cache" || die "cannot write to $cache; set XDG_CACHE_HOME"
  (
    flock 9
    has_python_env "$env" "$@" && exit 0
    rm -rf "$env"
    trap 'rm -rf "$env"' EXIT
    trap 'exit 143' INT TERM
    python3 -m venv "$env" >&2 && mkdir "$env/tmp" || exit 1
    TMPDIR=$env/tmp "$env/bin/python" -m pip install --quiet --no-cache-dir --no-compile "$@" >&2 || exit 1
    rm -rf "$env/tmp"
    echo "$*" >"$env/.complete"
    trap - EXIT
  ) 9>"$env.lock" </dev/null
}

has_python_env() {
  local env=$1
  shift
  [[ -x $env/bin/python && -f $env/.complete && $(<"$env/.complete") == "$*" ]]
}

# torch_env TORCH_VERSION TORCHVISION_VERSION [REQUIREMENT...] installs official wheels as $cache/torch-TORCH_VERSION.
torch_env() {
  local name=torch-$1 wheels=("torch==$1" "torchvision==$2" "${@:3}")
  has_python_env "$cache/$name" "${wheels[@]}" && return 0
  say "installing torch $1 and torchvision $2 into $cache/$name. They are large: about 3 GB to download and 5 GB on disk."
  python_env "$name" "${wheels[@]}" || return 1
  # Importing once compiles just the modules that are used, which is far quicker than pip compiling them all.
  env -u PYTHONDONTWRITEBYTECODE "$cache/$name/bin/python" -c 'import torch, torchvision' >&2
}

# conda_env NAME PACKAGE... makes the environment $cache/NAME from conda-forge.
conda_env() {
  local prefix=$cache/$1 conda
  shift
  [[ ! -f $prefix/.complete || $(<"$prefix/.complete") != "$*" ]] || return 0
  conda=$(command -v micromamba || command -v mamba || command -v conda) || die "this needs micromamba, mamba or conda"
  say "installing $* into $prefix"
  rm -rf "$prefix"
  "$conda" create -q -y -p "$prefix" --override-channels -c conda-forge "$@" >&2 || die "could not install $1"
  echo "$*" >"$prefix/.complete"
}

# conda_torch TORCH_VERSION installs conda-forge's CPU builds of it and its torchvision as $cache/conda-torch-TORCH_VERSION.
conda_torch() {
  local -A beside=([1.13.1]="0.14.1 3.10" [2.1.2]="0.16.1 3.12" [2.6.0]="0.21.0 3.13" [2.13.0]="0.28.0 3.12")
  conda_env "conda-torch-$1" "pytorch=$1=cpu*" "torchvision=${beside[$1]% *}=cpu*" "python=${beside[$1]#* }"
}

# Exports MEMPROBE_TORCH: the user's, else what python3 imports, else the pinned wheels.
choose_torch() {
  if [[ -z ${MEMPROBE_TORCH:-} ]]; then
    if python3 -c 'import torch, torchvision' 2>/dev/null; then
      MEMPROBE_TORCH=$(python3 -c 'import sys; print(sys.executable)')
    else
      "$root/scripts/install-torch"
      MEMPROBE_TORCH=$(readlink -f "$cache/default-torch")
    fi
  fi
  export MEMPROBE_TORCH
}

# Only its headers and libexecutorch.so are used.
executorch_env() {
  python_env executorch-1.6.0 --no-deps executorch==1.6.0 || die "could not install ExecuTorch"
}

# pytest, ruff, mypy and what the tests import, as $cache/tools.
tools_env() {
  python_env tools pytest==8.4.2 pytest-timeout==2.4.0 jsonschema==4.26.0 junitparser==4.0.2 numpy==2.2.6 ruff==0.17.8 \
    mypy==2.5.0 ipykernel==7.4.0 pytest-xdist==3.8.0 || die "could not install the Python tools"
}

# env_with_cuda_torch NAME REQUIREMENT... makes $cache/NAME, which also sees the official wheels of torch 2.13, or of
# the environment that MEMPROBE_CUDA_TORCH names.
env_with_cuda_torch() {
  local packages base=${MEMPROBE_CUDA_TORCH:-$cache/torch-2.13.0}
  [[ -n ${MEMPROBE_CUDA_TORCH:-} ]] || torch_env 2.13.0 0.28.0 || die "could not install torch"
  packages=$(echo "$base"/lib/python3*/site-packages)
  PYTHONPATH=$packages python_env "$@" || die "could not install $2"
  echo "$packages" >"$(echo "$cache/$1"/lib/python3*/site-packages)/torch.pth"
}

# The libraries of the jobs that are run on the simulated GPU.
gpu_jobs_env() {
  env_with_cuda_torch gpu-jobs transformers==5.17.0 peft accelerate lightning==2.6.6 timm==1.0.27
}
