CARGO ?= cargo
PROFILE ?= release
CARGO_TARGET_DIR ?= target
DIST ?= $(CARGO_TARGET_DIR)/dist

CNIDIR ?= /opt/cni/bin
PREFIX ?= /usr/local

# A chain's later plugins are replaced first, so that no old plugin follows a new one in an ADD.
PLUGINS := checkpoint portmap firewall bandwidth sbr tuning bridge ipvlan macvlan ptp host-local static loopback
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
MACHINE := $(shell uname -m)
ARCH := $(subst x86_64,amd64,$(subst aarch64,arm64,$(MACHINE)))

# sudo usually hides Rust, and `make && sudo make install` has no need of it.
HAS_RUST := $(shell command -v $(CARGO))
TRIPLE := $(if $(HAS_RUST),$(shell $(CARGO) -vV | sed -n 's/^host: //p'),$(MACHINE)-unknown-linux-gnu)
BUILT := $(CARGO_TARGET_DIR)/$(TRIPLE)/$(PROFILE:dev=debug)

COMMAND := $(PREFIX)/bin/holdfast
UNIT := $(PREFIX)/lib/systemd/system/holdfast-watch.service
MAN := $(PREFIX)/share/man/man1/holdfast.1
ALERTS := $(PREFIX)/share/holdfast/prometheus-alerts.yml
BASH := $(PREFIX)/share/bash-completion/completions/holdfast
FISH := $(PREFIX)/share/fish/vendor_completions.d/holdfast.fish
ZSH := $(PREFIX)/share/zsh/$(if $(filter /usr,$(PREFIX)),vendor-completions,site-functions)/_holdfast

TARBALL := holdfast-linux-$(ARCH)-v$(VERSION).tgz
DEB := holdfast_$(VERSION)_$(ARCH).deb
STAGE := $(abspath $(DIST))/stage

# $(call put,MODE,PATH,COMMAND) installs what COMMAND prints. A runtime may start a plugin
# at any moment, so each file is written beside its place, synced, and then renamed.
put = umask 022 && to="$(DESTDIR)$(2)" && draft="$${to%/*}/.$${to\#\#*/}.new" && mkdir -p "$${to%/*}" \
	&& { $(3) > "$$draft" && chmod $(1) "$$draft" && sync "$$draft" && mv -f "$$draft" "$$to" \
	|| { rm -f "$$draft"; exit 1; }; } && echo "installed $$to"

.PHONY: build install uninstall dist demo bench test test-unit test-quick test-vm test-full-sweep soak

build:
	$(CARGO) build --profile $(PROFILE) --target-dir $(CARGO_TARGET_DIR) --package holdfast-plugins --package holdfast

install: $(if $(HAS_RUST),build)
	@test -x $(BUILT)/holdfast || { echo "nothing is built in $(BUILT): run make first" >&2; exit 1; }
	@for plugin in $(PLUGINS); do $(call put,755,$(CNIDIR)/$$plugin,cat $(BUILT)/$$plugin) || exit; done
	@$(call put,755,$(COMMAND),cat $(BUILT)/holdfast)
	@$(call put,644,$(UNIT),sed 's|@BINDIR@|$(PREFIX)/bin|' packaging/holdfast-watch.service)
	@$(call put,644,$(MAN),$(BUILT)/holdfast man)
	@$(call put,644,$(ALERTS),cat packaging/prometheus-alerts.yml)
	@$(call put,644,$(BASH),$(BUILT)/holdfast completions bash)
	@$(call put,644,$(FISH),$(BUILT)/holdfast completions fish)
	@$(call put,644,$(ZSH),$(BUILT)/holdfast completions zsh)

# It leaves the journal, and any plugin that has since been replaced by another's.
uninstall:
	@for plugin in $(PLUGINS); do \
		file="$(DESTDIR)$(CNIDIR)/$$plugin"; \
		if grep -qsF +holdfast. "$$file"; then rm -v "$$file" || exit; fi; \
	done
	@rm -fv $(foreach file,$(COMMAND) $(UNIT) $(MAN) $(ALERTS) $(BASH) $(FISH) $(ZSH),"$(DESTDIR)$(file)")

dist: build
	rm -rf $(STAGE)
	$(MAKE) --silent install DESTDIR=$(STAGE)/deb PREFIX=/usr CNIDIR=/opt/cni/bin
	gzip -9n $(STAGE)/deb/usr/share/man/man1/holdfast.1
	install -Dm644 LICENSE $(STAGE)/deb/usr/share/doc/holdfast/copyright
	install -dm755 $(STAGE)/deb/DEBIAN $(STAGE)/tar
	sed 's/@VERSION@/$(VERSION)/; s/@ARCH@/$(ARCH)/' packaging/control > $(STAGE)/deb/DEBIAN/control
	dpkg-deb --root-owner-group -Zgzip --build $(STAGE)/deb $(DIST)/$(DEB)
	install -m755 $(addprefix $(BUILT)/,$(PLUGINS) holdfast) $(STAGE)/tar
	install -m644 LICENSE $(STAGE)/tar/LICENSE.holdfast
	cd $(STAGE)/tar && tar --owner=0 --group=0 --numeric-owner -czf ../../$(TARBALL) ./*
	cd $(DIST) && sha256sum $(TARBALL) $(DEB) > SHA256SUMS
	rm -r $(STAGE)

bench:
	$(CARGO) run --release --package holdfast-integration --bin bench -- $(ARGS)

demo:
	@$(CARGO) run --quiet --package holdfast-integration --bin demo

test:
	$(CARGO) test --workspace --no-fail-fast

# The decisions: plans, the diff, ports, reclaim, addresses and the migration. They need no namespace.
test-unit:
	$(CARGO) test --package holdfast-plugins --package holdfast-model --package holdfast-state \
		--package holdfast-ipam --package holdfast-cni --package holdfast-engine --package holdfast-settings

# Without the real runtimes, the crash sweeps, the packages, the upgrade, the random hosts and the soak.
test-quick:
	$(CARGO) test --workspace --exclude holdfast-integration
	$(CARGO) test --package holdfast-integration --test harness --test chain --test restart --test compat \
		--test shared_host --test living --test plugins --test settings --test handover --test why
	$(CARGO) test --package holdfast-integration --test command -- --skip packaging::

# The VLAN and ipvlan tests and the main scenarios on Debian's kernel, under QEMU.
test-vm:
	$(CARGO) run --package holdfast-integration --bin vm

# Several runtimes at once, beside kills, flushes and repairs. `make test` has a minute of it.
SOAK_SECONDS ?= 1800
soak:
	HOLDFAST_SOAK_SECONDS=$(SOAK_SECONDS) $(CARGO) test --package holdfast-integration --test soak

# Every kill point and power cut, where `make test` takes a share of some.
test-full-sweep:
	HOLDFAST_SWEEP=full $(CARGO) test --package holdfast-integration --test crash
