# The hooks run the linters of `scripts/run lint`, in the versions that constraints.txt pins.
# To enable them: python3 scripts/run lint && .venv/bin/pre-commit install
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: python3 scripts/run lint ruff-check
        language: system
        types: [python]
        pass_filenames: false
      - id: ruff-format
        name: ruff format --check
        entry: python3 scripts/run lint ruff-format
        language: system
        types: [python]
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: python3 scripts/run lint mypy
        language: system
        types: [python]
        pass_filenames: false
      - id: import-linter
        name: import contracts
        entry: python3 scripts/run lint import-linter
        language: system
        types: [python]
        pass_filenames: false
