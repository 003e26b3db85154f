# The checks of `make lint`, with the tools that it puts in .venv. Enable them: pre-commit install
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: Ruff's checks
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: Ruff's formatting
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: Types
        entry: .venv/bin/mypy
        language: system
        types: [python]
        pass_filenames: false
      - id: lint-imports
        name: Import layers
        entry: .venv/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
