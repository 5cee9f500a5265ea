PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# mmprep with its own dependencies; and with all that the tests need too.
BASE := $(VENV)/.base
READY := $(VENV)/.ready
RECIPES := llava vila longvu qwen2.5-vl internvl nemo-qwen2-vl mindspeed-internvl audio-flamingo-3 vace

.PHONY: install lint quick test long browser demo fuzz bench compare models attention floors swift lock schema $(RECIPES)

install: $(READY)

$(BASE) $(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.$(if $(filter $(READY),$@),[dev])'
	touch $(BASE) $@

# One thread for each process, and freed memory is kept, since faulting it in again takes long.
PYTEST := OMP_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=1073741824 \
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

quick: lint
	$(PYTEST) -m "not slow and not long"

test: lint browser
	$(PYTEST) -m "not long"

long: $(READY)
	$(PYTEST) -m long

# The report is tested in Chromium. Where that cannot be installed, the test is skipped.
browser:
	@command -v chromium >/dev/null \
		|| { [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && apt-get -qq update \
			&& DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends chromium >/dev/null; } \
		|| echo "chromium is not installed, so the report's test in a browser will be skipped"

demo: $(BASE)
	$(BIN)/python examples/make_demo_data.py out/demo/data
	$(BIN)/mmprep run recipes/demo.yaml --overwrite
	$(BIN)/mmprep inspect out/demo --pack 0

# make fuzz [SEED=N] [CASES=N] [ONLY="json tars"]: the long run of what tests/test_fuzz.py samples.
fuzz: $(READY)
	$(BIN)/python -m tools.fuzz $(ONLY) --seed $(or $(SEED),0) --cases $(or $(CASES),100000)

# make NAME DATA=FOLDER [MODEL=NAME_OR_FOLDER] [OUT=FOLDER] [FLAGS=--dry-run]
# A recipe takes paths from its own folder, so those given here are made absolute.
$(RECIPES): $(BASE)
	@[ -n "$$DATA" ] || { echo "give DATA=FOLDER, laid out as recipes/$@.yaml says" >&2; exit 2; }
	@full() { case "$$1" in "" | /* | "~"* | *://*) printf %s "$$1" ;; *) printf %s "$$PWD/$$1" ;; esac; }; \
		if [ -d "$$MODEL" ]; then MODEL="$$(full "$$MODEL")"; fi; \
		DATA="$$(full "$$DATA")" OUT="$$(full "$$OUT")" MODEL="$$MODEL" \
		$(BIN)/mmprep run recipes/$@.yaml $(FLAGS)

# Rewrites what follows from the settings classes. Run it after adding or changing a setting.
schema: $(READY)
	$(BIN)/python -m mmprep schema > recipes/schema.json
	$(BIN)/python -m tools.keywords > mmprep/keywords.py
	$(BIN)/ruff format --quiet mmprep/keywords.py
	$(BIN)/python -m tools.commands > docs/reference/commands.md

# make bench DATA=FOLDER [ONLY="images text"] [SCALE=0.1]; docs/performance.md has the method.
# The peers lie apart, since transformers and datasets change decoders where they find torchcodec.
bench: $(READY)
	@[ -d "$$DATA" ] || { echo "give DATA=FOLDER, with photos, videos, sounds and JSON" >&2; exit 2; }
	$(BIN)/pip install --quiet --no-deps --upgrade --target out/peers --requirement benchmarks/peers.txt
	PYTHONPATH=out/peers $(BIN)/python -m benchmarks "$$DATA" $(ONLY) --scale $(or $(SCALE),1)

# make compare [WITH=COMMIT] [ONLY="qwen preset"]: the same bytes and batches as that commit?
compare: $(READY)
	$(BIN)/python -m tools.compare $(or $(WITH),HEAD) $(ONLY)

# make models [ONLY="gemma3 text"] [UPDATE=1]. What only some types need lies apart.
models: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target out/model-needs --requirement tools/models-requirements.txt
	OMP_NUM_THREADS=1 PYTHONPATH=out/model-needs $(BIN)/python -m tools.models $(ONLY) $(if $(UPDATE),--update)

# Trains with ms-swift, in an environment with its own pins.
swift: $(READY)
	$(BIN)/python -m tools.swift

# make attention [ONLY="llava text"]: each packed type under flash attention, and split over ranks.
# Then the tests of ring-flash-attention's own code, which lies apart.
attention: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target out/model-needs --requirement tools/models-requirements.txt
	$(BIN)/pip install --quiet --no-deps --upgrade --target out/ring ring-flash-attn==0.1.8
	OMP_NUM_THREADS=1 PYTHONPATH=out/model-needs $(BIN)/python -m tools.attention $(ONLY)
	PYTHONPATH=out/ring $(BIN)/pytest -q tests/stream/test_parallel.py -k ring_flash

# make floors [ONLY=tests/media]: the tests, with the lowest versions that pyproject.toml allows.
# Before Pillow 13, an uncompressed YCbCr TIFF is rejected.
floors:
	$(PYTHON) -m venv out/floors
	$(PYTHON) tools/floors.py > out/floors/constraints.txt
	out/floors/bin/pip install --quiet --constraint out/floors/constraints.txt --editable '.[dev]'
	$(subst $(BIN),out/floors/bin,$(PYTEST)) -m "not long" -k "not YCbCr-tiff" $(ONLY)

# Pins what is installed. As constraints, the CUDA packages apply only where torch asks for them.
lock:
	$(BIN)/pip freeze --exclude-editable > constraints.txt
