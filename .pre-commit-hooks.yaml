- id: sprag-pre-commit
  name: Sprag's guards
  description: Holds the staged change to the rules in .sprag/rules.
  entry: sprag check --staged
  language: python
  pass_filenames: false
  always_run: true
  stages: [pre-commit]
- id: sprag-commit-msg
  name: Sprag's guards on the message
  description: Holds the commit's message to the rules in .sprag/rules.
  entry: sprag check --message
  language: python
  stages: [commit-msg]
