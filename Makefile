# `make help` lists the targets. Everything here works with macOS's make and bash.

.DEFAULT_GOAL := help
.PHONY: help test test-unit lint lint-rust lint-go

# Tests and demos talk to loopback only, whatever the caller's environment holds.
OFFLINE := env -u AWS_PROFILE -u AWS_SESSION_TOKEN AWS_EC2_METADATA_DISABLED=true AWS_ACCESS_KEY_ID=made-up \
	AWS_SECRET_ACCESS_KEY=made-up AWS_ENDPOINT_URL=http://127.0.0.1:9 KUBECONFIG=/dev/null
# The integration tests that need no other program.
RUST_ONLY_TESTS := $(filter-out moto,$(notdir $(patsubst %/main.rs,%,\
	$(wildcard cli/tests/*/main.rs shared/*/tests/*/main.rs tests/simulation/tests/*/main.rs))))

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-18s %s\n", $$1, $$2 }' Makefile

test: test-safeguards ## Run every test, installing what they need into .tools/
	scripts/install-tools.sh python node
	cargo build --locked --workspace
	rm -rf target/sandbox-calls
	$(OFFLINE) cargo test --locked --workspace --no-fail-fast -- --test-threads 4
	$(MAKE) test-infra test-iam

test-unit: ## Run the tests that need only Rust
	$(OFFLINE) cargo test --locked --workspace --exclude offramp-sandbox --lib --bins $(addprefix --test ,$(RUST_ONLY_TESTS))

lint: lint-rust lint-go lint-infra lint-dependencies ## Run every formatter's check, linter and type checker

lint-rust: ## Run rustfmt and clippy
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked -p offramp --no-default-features --all-targets -- -D warnings
	cargo fmt --manifest-path tests/fuzz/Cargo.toml --check
	cargo clippy --locked --manifest-path tests/fuzz/Cargo.toml --target-dir target -- -D warnings

lint-go: ## Run gofmt and go vet on the tests' Karpenter
	tests/karpenter/go.sh vet .
	@unformatted=$$(gofmt -d tests/karpenter) && test -z "$$unformatted" || { echo "$$unformatted" >&2; exit 1; }

# Packages and infrastructure. docs/install.md describes the variables.

ARCH ?= x86_64
CDK := npm --prefix infra/cdk run --silent
SAM_TEMPLATE := infra/sam/template.yaml
CHART := infra/helm/offramp

.PHONY: stacks package deploy test-infra test-iam lint-infra

stacks: ## Write infra/stack.yaml into the SAM template, the CDK construct and the Terraform module
	scripts/install-tools.sh node terraform
	$(CDK) stacks

package: ## Build the Lambda zips (ARCH=x86_64 or arm64)
	scripts/package.sh $(ARCH)

deploy: ## Package, then create or update the stack (CLUSTER=name, PARAMETERS='Key=value ...')
	@test -n "$(CLUSTER)" || { echo "Name the cluster: make deploy CLUSTER=NAME" >&2; exit 2; }
	scripts/package.sh $(ARCH)
	scripts/deploy.sh $(CLUSTER) $(ARCH) $(PARAMETERS)

test-infra: ## Test the SAM template, the CDK construct, the Terraform module and the alert rules
	scripts/install-tools.sh python node terraform promtool
	cargo build --locked --workspace
	$(CDK) test
	.tools/promtool/bin/promtool check rules --lint-fatal $(CHART)/files/alerts.yaml
	.tools/promtool/bin/promtool test rules infra/helm/alerts.test.yaml

test-iam: ## Hold the roles against the AWS calls that the end-to-end tests recorded
	scripts/install-tools.sh node
	$(CDK) test:iam

lint-infra: ## Lint the template, the module, the chart, the TypeScript, the scripts and the workflows
	scripts/install-tools.sh python node lint terraform helm
	.tools/terraform/bin/tofu fmt -check -diff -recursive infra/terraform
	.tools/terraform/bin/tofu fmt -check -diff infra/cdk/test/support/eks-module
	.tools/terraform/bin/tflint --chdir infra/terraform --recursive --call-module-type local
	$(OFFLINE) .tools/helm/bin/helm lint --strict --quiet $(CHART)
	.tools/venv/bin/cfn-lint $(SAM_TEMPLATE)
	$(CDK) lint
	.tools/venv/bin/ruff check --no-cache scripts
	.tools/venv/bin/mypy --strict --cache-dir /dev/null scripts
	.tools/lint/bin/shellcheck scripts/*.sh tests/*/*.sh tests/sandbox/hosts/*.sh .ci/run
	.tools/lint/bin/actionlint -shellcheck .tools/lint/bin/shellcheck

# The supply chain. SECURITY.md describes these.

.PHONY: lint-dependencies audit sbom

lint-dependencies: ## Check the crates' licences, bans and sources, and that actions are pinned by commit
	scripts/install-tools.sh deny
	.tools/deny/bin/cargo-deny --locked check licenses bans sources
	@if grep -En '^[ -]*uses:' .github/workflows/* | grep -Ev '@[0-9a-f]{40} # v'; then \
		echo "Pin these as OWNER/NAME@COMMIT # vVERSION" >&2; exit 1; fi

audit: ## Check the crates against RustSec's advisories (needs the internet)
	scripts/install-tools.sh deny
	.tools/deny/bin/cargo-deny --locked check advisories

sbom: ## List the locked crates in dist/offramp-sbom.cdx.json
	scripts/install-tools.sh syft
	SYFT_CHECK_FOR_APP_UPDATE=false SYFT_FILE_METADATA_SELECTION=none .tools/syft/bin/syft scan file:Cargo.lock --source-name offramp \
		--source-version "$$(sed -n 's/^version = "\(.*\)"$$/\1/p' Cargo.toml)" --output cyclonedx-json=dist/offramp-sbom.cdx.json

.PHONY: soak-simulation test-safeguards

test-safeguards: ## Check that each patch that removes a safeguard still applies
	tests/simulation/safeguards.sh --check

soak-simulation: ## Check the safety rules on seeded histories, then the checks (HISTORIES=100000 FIRST_SEED=101000000)
	cargo run --locked --profile soak -p offramp-simulation -- --histories $(or $(HISTORIES),100000) --first-seed $(or $(FIRST_SEED),101000000)
	tests/simulation/safeguards.sh

.PHONY: demo fuzz

REPLAY := cargo run --quiet --locked -p offramp --no-default-features -- replay

demo: ## Replay a scale-in under a PDB, a spot interruption, and a bad replacement (needs only Rust)
	@cargo build --locked -p offramp --no-default-features
	@for sample in scale-in spot-interruption 'health-retirement --bad-image'; do \
		printf '\n$$ offramp replay %s\n' "$$sample"; $(REPLAY) $$sample || exit; done

FUZZ_SECONDS ?= 30

fuzz: ## Fuzz each parser for FUZZ_SECONDS (needs a C++ compiler)
	scripts/fuzz.sh $(FUZZ_SECONDS)

# The sandbox. docs/development/sandbox.md and docs/development/benchmarks.md describe these.

.PHONY: sandbox test-karpenter test-nodes bench bench-nodes soak soak-sandbox

sandbox: ## Run the whole system on loopback until Ctrl-C (ARGS=--fresh starts before the install)
	cargo build --locked --workspace
	target/debug/offramp-sandbox run $(ARGS)

test-karpenter: ## Roll NodePools under Karpenter's real controllers (needs Go; ONLY=a_bad picks some)
	scripts/install-tools.sh karpenter
	cargo build --locked --workspace
	$(OFFLINE) cargo test --locked --workspace --test e2e -- --ignored --test-threads 4 karpenter::$(ONLY)

test-nodes: ## Retire real nodes under traffic (needs root on Linux, with cgroup v1; ONLY=hook picks some)
	tests/sandbox/hosts/check.sh
	cargo build --locked --workspace
	$(OFFLINE) cargo test --locked --workspace --test nodes -- --include-ignored --nocapture --test-threads 16 $(ONLY)

bench-nodes: ## Count failed requests beside kubectl drain (needs what test-nodes does; NTH=PATH adds that binary)
	tests/sandbox/hosts/check.sh
	cargo build --locked --workspace
	$(OFFLINE) target/debug/offramp-sandbox bench-nodes $(if $(NTH),--nth $(NTH)) $(BENCH)

# scripts/package.sh says why the functions are built without jitter entropy.
bench: ## Measure release builds (some need root on Linux, with cgroup v1; BENCH='pods pdb' picks some, NTH=PATH adds that binary)
	AWS_LC_SYS_NO_JITTER_ENTROPY=1 cargo build --locked --release --workspace
	$(OFFLINE) target/release/offramp-sandbox bench $(if $(NTH),--nth $(NTH)) $(BENCH)

soak: soak-simulation soak-sandbox ## Run both soaks

soak-sandbox: ## Retire 200 nodes while functions are killed and the API server restarts (SEED=1)
	cargo build --locked --workspace
	target/debug/offramp-sandbox soak --seed $(or $(SEED),1)
