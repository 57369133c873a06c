name: transformer-spec
description: Check Transformers, or watch a training run, and annotate the faulty lines. Their code is executed.

inputs:
  command:
    description: check or watch
    default: check
  args:
    description: Its targets and options, quoted as in a shell. Without any, check takes those of pyproject.toml.
    default: ""
  working-directory:
    description: Where the command runs
    default: .

runs:
  using: composite
  steps:
    - name: Install transformer-spec beside the project's own libraries
      shell: bash
      run: python -m pip install --quiet "$GITHUB_ACTION_PATH"
    - name: Run it
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env: # an input that stood in the script itself would be run as code
        COMMAND: ${{ inputs.command }}
        ARGS: ${{ inputs.args }}
      run: |
        python -P -c 'import os, shlex
        from transformer_spec.cli import app
        app([os.environ["COMMAND"], "--output-format=github", *shlex.split(os.environ["ARGS"])])'
