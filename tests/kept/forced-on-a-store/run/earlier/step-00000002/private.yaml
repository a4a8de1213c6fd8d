format_version: 1
container:
  env:
    ANY: value
