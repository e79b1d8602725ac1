CARGO ?= cargo
PROFILE ?= release
CARGO_TARGET_DIR ?= target
DIST ?= $(CARGO_TARGET_DIR)/dist

# A network test spends much of its time waiting for the kernel.
export RUST_TEST_THREADS ?= $(shell echo $$((3 * $$(nproc))))

CNIDIR ?= /opt/cni/bin
PREFIX ?= /usr/local

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
NATIVE_ARCH := $(subst x86_64,amd64,$(subst aarch64,arm64,$(shell uname -m)))
# `make dist ARCH=arm64` builds for another processor.
ARCH := $(NATIVE_ARCH)
MACHINE := $(subst amd64,x86_64,$(subst arm64,aarch64,$(ARCH)))
IS_CROSS := $(filter-out $(NATIVE_ARCH),$(ARCH))

# sudo usually hides Rust, and `make && sudo make install` has no need of it.
HAS_RUST := $(shell command -v $(CARGO))
NATIVE_TRIPLE := $(if $(HAS_RUST),$(shell $(CARGO) -vV | sed -n 's/^host: //p'),$(shell uname -m)-unknown-linux-gnu)
TRIPLE := $(if $(IS_CROSS),$(MACHINE)-unknown-linux-gnu,$(NATIVE_TRIPLE))
BUILD := $(CARGO) build --profile $(PROFILE) --target-dir $(CARGO_TARGET_DIR)
BUILT := $(CARGO_TARGET_DIR)/$(TRIPLE)/$(PROFILE:dev=debug)
# The command that installs the plugins and prints the man page, so it has to run on this machine.
NATIVE_COMMAND := $(CARGO_TARGET_DIR)/$(NATIVE_TRIPLE)/$(PROFILE:dev=debug)/holdfast
HOLDFAST := $(NATIVE_COMMAND)

COMMAND := $(PREFIX)/bin/holdfast
UNIT_DIR := $(PREFIX)/lib/systemd/system
UNITS := holdfast-watch.service holdfast-dhcp.service holdfast-dhcp.socket
MAN := $(PREFIX)/share/man/man1/holdfast.1
ALERTS := $(PREFIX)/share/holdfast/prometheus-alerts.yml
BASH := $(PREFIX)/share/bash-completion/completions/holdfast
FISH := $(PREFIX)/share/fish/vendor_completions.d/holdfast.fish
ZSH := $(PREFIX)/share/zsh/$(if $(filter /usr,$(PREFIX)),vendor-completions,site-functions)/_holdfast

STAGE := $(abspath $(DIST))/stage
# Where the packages keep the plugins, with the command beside them.
LIBEXEC := /usr/libexec/holdfast
MAINTAINER ?= The Holdfast authors <holdfast@holdfast.invalid>
FILL := sed 's/@VERSION@/$(VERSION)/; s/@ARCH@/$(ARCH)/; s/@MAINTAINER@/$(MAINTAINER)/; s/@DATE@/$(shell date -uR)/'

# $(call put,MODE,PATH,COMMAND) installs what COMMAND prints. `holdfast watch` may read its own
# file at any moment, so each is written beside its place, synced, and then renamed.
put = umask 022 && to="$(DESTDIR)$(2)" && draft="$${to%/*}/.$${to\#\#*/}.new" && mkdir -p "$${to%/*}" \
	&& { $(3) > "$$draft" && chmod $(1) "$$draft" && sync "$$draft" && mv -f "$$draft" "$$to" \
	|| { rm -f "$$draft"; exit 1; }; } && echo "installed $$to"

.PHONY: build install install-command uninstall dist stage tarball image deb rpm
.PHONY: demo bench test test-all test-rest test-waiting test-packaging test-debian test-unit test-quick test-vm test-arm64 test-full-sweep soak

build:
	$(BUILD) $(if $(IS_CROSS),--target $(TRIPLE)) --package holdfast-plugins --package holdfast
	$(if $(and $(IS_CROSS),$(filter $(NATIVE_COMMAND),$(HOLDFAST))),$(BUILD) --package holdfast)

install: $(if $(HAS_RUST),build)
	@test -x $(BUILT)/holdfast || { echo "nothing is built in $(BUILT): run make first" >&2; exit 1; }
	@umask 022 && $(HOLDFAST) install --from $(BUILT) --to "$(DESTDIR)$(CNIDIR)"
	@$(MAKE) --no-print-directory install-command

install-command:
	@$(call put,755,$(COMMAND),cat $(BUILT)/holdfast)
	@for unit in $(UNITS); do \
		$(call put,644,$(UNIT_DIR)/$$unit,sed 's|@BINDIR@|$(PREFIX)/bin|; s|@CNIDIR@|$(CNIDIR)|' packaging/$$unit) || exit; \
	done
	@$(call put,644,$(MAN),$(HOLDFAST) man)
	@$(call put,644,$(ALERTS),cat packaging/prometheus-alerts.yml)
	@$(call put,644,$(BASH),$(HOLDFAST) completions bash)
	@$(call put,644,$(FISH),$(HOLDFAST) completions fish)
	@$(call put,644,$(ZSH),$(HOLDFAST) completions zsh)

# The containers of this machine do not run on the plugins under DESTDIR.
uninstall: $(if $(HAS_RUST),build)
	@holdfast=$(HOLDFAST); test -x "$$holdfast" || holdfast="$(DESTDIR)$(COMMAND)"; \
	if test -d "$(DESTDIR)$(CNIDIR)"; then \
		"$$holdfast" uninstall --to "$(DESTDIR)$(CNIDIR)" $(if $(DESTDIR),--files-only); \
	fi
	@rm -fv $(foreach file,$(COMMAND) $(addprefix $(UNIT_DIR)/,$(UNITS)) $(MAN) $(ALERTS) $(BASH) $(FISH) $(ZSH),"$(DESTDIR)$(file)")

dist: tarball image deb $(if $(shell command -v rpmbuild),rpm)
	@command -v rpmbuild > /dev/null || echo "no .rpm was built: install rpmbuild for that" >&2
	rm -r $(STAGE)
	cd $(DIST) && sha256sum holdfast*$(VERSION)* > SHA256SUMS

# The files that both packages have.
stage: build
	rm -rf $(STAGE)
	umask 022 && $(HOLDFAST) install --from $(BUILT) --to $(STAGE)/root$(LIBEXEC)
	$(MAKE) --silent install-command DESTDIR=$(STAGE)/root PREFIX=/usr CNIDIR=$(LIBEXEC)
	mv $(STAGE)/root/usr/bin/holdfast $(STAGE)/root$(LIBEXEC)
	ln -s ../libexec/holdfast/holdfast $(STAGE)/root/usr/bin
	gzip -9n $(STAGE)/root/usr/share/man/man1/holdfast.1

tarball: stage
	cp -al $(STAGE)/root$(LIBEXEC) $(STAGE)/tar
	install -m644 LICENSE $(STAGE)/tar/LICENSE.holdfast
	cd $(STAGE)/tar && tar --owner=0 --group=0 --numeric-owner -czf ../../holdfast-linux-$(ARCH)-v$(VERSION).tgz ./*

image: stage
	packaging/image.sh $(STAGE)/root$(LIBEXEC) $(ARCH) $(VERSION) > $(DIST)/holdfast-image-$(ARCH)-v$(VERSION).tar

deb: stage
	cp -al $(STAGE)/root $(STAGE)/deb
	install -dm755 $(STAGE)/deb/DEBIAN
	install -m755 $(addprefix packaging/deb/,postinst prerm postrm) $(STAGE)/deb/DEBIAN
	install -Dm644 packaging/deb/lintian-overrides $(STAGE)/deb/usr/share/lintian/overrides/holdfast
	install -Dm644 LICENSE $(STAGE)/deb/usr/share/doc/holdfast/copyright
	umask 022 && $(FILL) packaging/deb/changelog | gzip -9n > $(STAGE)/deb/usr/share/doc/holdfast/changelog.gz
	$(FILL) packaging/deb/control > $(STAGE)/deb/DEBIAN/control
	cd $(STAGE)/deb && echo "Installed-Size: $$(du -sk --apparent-size usr | cut -f1)" >> DEBIAN/control
	cd $(STAGE)/deb && umask 022 && find usr -type f | sort | xargs md5sum > DEBIAN/md5sums
	dpkg-deb --root-owner-group -Zgzip -z6 --build $(STAGE)/deb $(DIST)/holdfast_$(VERSION)_$(ARCH).deb

rpm: stage
	rpmbuild --quiet -bb --target $(MACHINE)-linux --define '_topdir $(STAGE)/rpm' --define '_rpmdir $(abspath $(DIST))' \
		--define 'staged $(STAGE)/root' --define 'licence $(CURDIR)/LICENSE' --define 'holdfast_version $(VERSION)' \
		packaging/holdfast.spec

bench:
	$(CARGO) run --release --package holdfast-integration --bin bench -- $(ARGS)

demo:
	@$(CARGO) run --quiet --package holdfast-integration --bin demo

# What `make test` leaves to `make test-all`: whole suites, and by name some tests of the others.
BUSY_SUITES := crash hosts upgrade
WAITING_SUITES := runtimes soak
SLOW_TESTS := ::iptables_legacy distributions:: gates:: tampering:: cost:: systemd_networkd firewalld
SUITES := $(basename $(notdir $(wildcard integration/tests/*)))
QUICK_SUITES := $(filter-out $(BUSY_SUITES) $(WAITING_SUITES),$(SUITES))
# $(call suites,NAMES) runs those of integration/tests.
suites = $(CARGO) test --package holdfast-integration --no-fail-fast $(addprefix --test ,$(1))

# Every plugin, verb and command.
test:
	$(CARGO) test --workspace --exclude holdfast-integration --no-fail-fast
	$(call suites,$(QUICK_SUITES)) -- $(addprefix --skip ,packaging:: $(SLOW_TESTS))

test-quick: test

test-all: test test-rest test-debian test-vm test-arm64

test-rest:
	$(CARGO) test --package holdfast-integration --lib --bins
	$(CARGO) test --package holdfast-integration --doc
	$(call suites,$(QUICK_SUITES)) -- --skip packaging:: $(SLOW_TESTS)
	$(MAKE) --jobs=2 --output-sync test-waiting test-packaging
	$(call suites,$(BUSY_SUITES))

# These mostly wait, and the packages' tests mostly compile, so the two share the processors.
test-waiting:
	MAKEFLAGS= $(call suites,$(WAITING_SUITES))

test-packaging:
	MAKEFLAGS= nice $(call suites,command) -- packaging::

# The rules and the takeover, with the iptables and nft of the releases before and after Debian 12.
RULE_TESTS := ::iptables_nft takeover:: portmap:: iptables:: other_rules:: mixed:: exemptions:: saved_rulesets:: \
	native_rules:: moving_back:: adopt:: hand_back::
test-debian:
	for release in 11 13; do \
		HOLDFAST_DEBIAN=$$release $(call suites,chain compat handover restart shared_host) -- $(RULE_TESTS) || exit; \
	done

# The decisions: plans, the diff, ports, reclaim, addresses and the migration. They need no namespace.
test-unit:
	$(CARGO) test --package holdfast-plugins --package holdfast-model --package holdfast-state \
		--package holdfast-ipam --package holdfast-cni --package holdfast-engine --package holdfast-settings --package holdfast-dhcp

# The VLAN, ipvlan, VRF and dummy tests and the main scenarios on Debian's kernel, under QEMU.
test-vm:
	$(CARGO) run --package holdfast-integration --bin vm

# The main scenarios on Debian's arm64 kernel, likewise.
test-arm64:
	$(CARGO) run --package holdfast-integration --bin vm -- --arm64

# Several runtimes at once, beside kills, flushes and repairs. `make test-all` has a minute of it.
SOAK_SECONDS ?= 1800
soak:
	HOLDFAST_SOAK_SECONDS=$(SOAK_SECONDS) $(CARGO) test --package holdfast-integration --test soak

# Every kill point and power cut, where `make test-all` takes a share of some.
test-full-sweep:
	HOLDFAST_SWEEP=full $(CARGO) test --package holdfast-integration --test crash
