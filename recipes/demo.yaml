# yaml-language-server: $schema=schema.json
# What `make demo` runs, on the data that examples/make_demo_data.py draws.
# Paths are relative to this file. docs/reference/recipes.md explains the keys.
output: ../out/demo
model: HuggingFaceTB/SmolVLM-256M-Instruct
max_tiles: 1
seq_len: 512

datasets:
  shapes:
    files: ../out/demo/data/shapes.json
  sums:
    files: ../out/demo/data/sums.jsonl
    weight: 2
