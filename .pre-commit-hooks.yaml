- id: transformer-spec-check
  name: transformer-spec check
  description: Check the Transformers in the changed files and notebooks. Their code is executed.
  entry: transformer-spec check --models-only
  language: python
  types_or: [python, jupyter]
  require_serial: true # it uses the cores itself

- id: transformer-spec-verify
  name: transformer-spec verify
  description: Hold a module to its baseline. Give the target and the folder as args.
  entry: transformer-spec verify
  language: python
  types: [python]
  pass_filenames: false
