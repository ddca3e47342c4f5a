name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    container:
      image: debian:12
      # The tests trace processes and make namespaces.
      options: --privileged --init --shm-size 2g --volume /usr/local/lib/android:/unused/android --volume /usr/share/dotnet:/unused/dotnet
    env:
      CUDA_HOME: /opt/cuda/targets/x86_64-linux
    steps:
      - name: Make room for the wheels of PyTorch
        run: find /unused -mindepth 2 -delete
      - name: Install what the scripts start from
        run: apt-get update && apt-get install -y bzip2 ca-certificates curl git python3 python3-venv
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      - name: Install CUDA's headers
        run: |
          micromamba create -y -p /opt/cuda --override-channels -c conda-forge cuda-version=13.0 cuda-cudart-dev cuda-crt cuda-cccl libcudnn-dev
          cp /opt/cuda/include/cudnn*.h "$CUDA_HOME/include"
      - name: Test and lint
        run: git config --global --add safe.directory "$PWD" && .ci/run
