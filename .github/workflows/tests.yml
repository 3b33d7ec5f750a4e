name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 120
    env:
      PIP_NO_CACHE_DIR: "1" # PyPI's torch for Linux brings several GB of CUDA, and a runner's disk is small
      HF_HUB_DISABLE_SYMLINKS_WARNING: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # a test upgrades the first release's lessons
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Keep the lessons' models
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ runner.os }}-${{ hashFiles('labkit/**/names.py') }}
      - run: python start.py test
