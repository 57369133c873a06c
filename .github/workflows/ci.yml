name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.session }} (Python ${{ matrix.python }})
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", session: tests }
          - { python: "3.11", session: package }
          - { python: "3.11", session: newest }
          - { python: "3.11", session: lowest }
          - { python: "3.13", session: torch -- 2.9.1 }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the package session installs from this repository's git URL
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install nox
      - run: nox -s ${{ matrix.session }}
