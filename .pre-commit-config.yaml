# These run the ruff that pyproject.toml pins, so a commit and CI agree.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: uv run --isolated --only-group lint ruff check --fix --force-exclude
        language: system
        types: [python]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: uv run --isolated --only-group lint ruff format --force-exclude
        language: system
        types: [python]
        require_serial: true
