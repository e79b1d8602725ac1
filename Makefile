CARGO ?= cargo

.PHONY: build demo test test-quick test-vm test-full-sweep

build:
	$(CARGO) build --release --package holdfast-plugins

demo:
	@$(CARGO) run --quiet --package holdfast-integration --bin demo

test:
	$(CARGO) test --workspace --no-fail-fast

# Without the real runtimes and the crash sweeps.
test-quick:
	$(CARGO) test --workspace --exclude holdfast-integration
	$(CARGO) test --package holdfast-integration --test harness --test chain --test restart --test compat

# The VLAN tests and the main scenarios on Debian's kernel, under QEMU.
test-vm:
	$(CARGO) run --package holdfast-integration --bin vm

# Every kill point and power cut, where `make test` takes a share of some.
test-full-sweep:
	HOLDFAST_SWEEP=full $(CARGO) test --package holdfast-integration --test crash
