VERSION := $(shell sed -n '/^\[workspace\.package\]/,/^\[/s/^version = "\(.*\)"/\1/p' Cargo.toml)
DEB := target/deb/agentguard_$(VERSION)_$(shell dpkg --print-architecture).deb
PLUGIN_DEB := target/deb/agentguard-plugin_$(VERSION)_all.deb

# To test against Proxmox's own code, name a root that contains it: `make test ROOT=DIR`. See docs/testing.md.
NODE := $(if $(ROOT),--root $(ROOT)) --deb $(DEB)

# The commits of releases 0.1.0 and 0.2.0, which the upgrade scenarios install.
RELEASES := d15383f 915461c
OLD_DEBS := $(RELEASES:%=target/deb/release-%.deb)

# These scenarios also run in a VM, on a distribution's kernel. The longest come first. See docs/lab.md.
VM_SCENARIOS := flush by-name hook vlan bond

# The Debian releases on which `test-agents` runs, each with its agents. Debian 12's Node.js is too old for Gemini CLI.
GUESTS := 12:claude,codex 13:claude,codex,gemini

# The JavaScript tools, which tests/plugin/prerequisites installs.
NODE_MODULES := $(CURDIR)/target/plugin-tests/node_modules

.PHONY: deb build old-debs unit-tests test test-all test-native test-vm test-agents test-panels demo bench lint lint-js
# The targets share build directories, and the scenarios need the machine to themselves.
.NOTPARALLEL:

deb:
	packaging/install-tools build-essential debhelper
	mkdir -p target/deb
	debian/rules clean binary

# Keep the paths of the build machine out of the binaries.
build: export RUSTFLAGS += --remap-path-prefix=$(or $(CARGO_HOME),$(HOME)/.cargo)=/cargo
build:
	cargo build --locked --release --bins --example generate
	rm -rf target/generated
	target/release/examples/generate target/generated
	packaging/third-party-licenses >target/generated/third-party-licenses

old-debs: $(OLD_DEBS)

# Earlier releases are built without optimization or compression, in one target directory so that they share dependencies.
target/deb/release-%.deb:
	rm -rf target/old/$* target/old/target/deb
	mkdir -p target/old/$* target/old/target target/deb
	git archive --output target/old/$*/source.tar $*
	tar --extract --touch --file target/old/$*/source.tar --directory target/old/$*
	ln -s ../target target/old/$*/target
	CARGO_PROFILE_RELEASE_OPT_LEVEL=0 DPKG_DEB_COMPRESSOR_TYPE=none $(MAKE) -C target/old/$* deb
	mv target/old/target/deb/agentguard_*.deb $@
	rm -rf target/old/$*

unit-tests:
	tests/node/prerequisites --install
	cargo test --locked

test-panels:
	tests/plugin/prerequisites
	NODE_PATH=$(NODE_MODULES) node tests/plugin/panels.test.js

test: deb unit-tests test-panels
	tests/scenarios/run --skip-slow $(NODE) --plugin-deb $(PLUGIN_DEB)

test-all: test-native test-vm

# Includes everything in `test`. The slow scenarios mostly wait, so they run in the same pool as the others.
test-native: deb old-debs unit-tests test-panels
	tests/scenarios/run $(NODE) --plugin-deb $(PLUGIN_DEB) $(OLD_DEBS:%=--old-deb %)
	tests/agreement/run

test-vm: deb
	tests/node/prerequisites --install
	tests/scenarios/run --vm $(NODE) $(VM_SCENARIOS)

# Downloads the real agents and Debian's packages. See docs/testing-agents.md.
test-agents: deb
	tests/agents/prerequisites
	tests/agents/run $(NODE) $(GUESTS)

bench: deb
	tests/node/prerequisites --install
	tests/bench/run $(NODE) --plugin-deb $(PLUGIN_DEB)

demo: deb
	tests/demo $(DEB)

# Scripts are found by their first line, since most have no extension.
scripts = $(shell git grep -I -n -E '^\#!.*$(1)' | sed -n 's/:1:\#!.*//p')

lint-js:
	tests/plugin/prerequisites
	NODE_PATH=$(NODE_MODULES) $(NODE_MODULES)/.bin/eslint --config tests/plugin/eslint.config.js $(shell git ls-files '*.js')

lint: deb
	packaging/install-tools shellcheck lintian
	cargo fmt --check
	tests/check-dependencies
	cargo clippy --locked --all-targets -- -D warnings
	shellcheck --external-sources --source-path=SCRIPTDIR $(sort $(call scripts,/(ba)?sh$$) $(shell git ls-files '*.sh'))
	for file in $(call scripts,/perl) $(shell git ls-files '*.pm' '*.pl' ':!plugin'); do \
	    perl -I tests/node/stand-in/usr/share/perl5 -c $$file || exit; \
	done
	for file in $(shell git ls-files 'plugin/*.pm'); do \
	    perl -T -I plugin/perl -I tests/scenarios/lib -MProxmoxApi -c $$file || exit; \
	done
	lintian --fail-on error,warning $(DEB) $(PLUGIN_DEB)
	$(MAKE) lint-js
