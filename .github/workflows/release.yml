name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@fbc6f3992d24b796d5a048ff273f7fcc4a7b6c09 # v5.1.0
        with:
          persist-credentials: false
      - name: Check that the tag matches each manifest
        run: |
          rust=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
          cdk=$(jq -r .version infra/cdk/package.json)
          chart=$(sed -En 's/^(version|appVersion): //p' infra/helm/offramp/Chart.yaml | sort -u)
          if [ "$GITHUB_REF_NAME" != "v$rust" ] || [ "$rust" != "$cdk" ] || [ "$rust" != "$chart" ]; then
            echo "::error::The tag is $GITHUB_REF_NAME, Cargo.toml has $rust, package.json $cdk and Chart.yaml $chart"
            exit 1
          fi

  cli:
    needs: version
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04, target: aarch64-unknown-linux-gnu }
          # For the image.
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-musl }
          - { runner: ubuntu-24.04, target: aarch64-unknown-linux-musl }
          # Compiling the EC2 SDK has taken 9 GB. This runner has 14, and the one with Apple's processor 7.
          - { runner: macos-15-intel, target: x86_64-apple-darwin }
          - { runner: macos-15-intel, target: aarch64-apple-darwin }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@fbc6f3992d24b796d5a048ff273f7fcc4a7b6c09 # v5.1.0
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target "$TARGET"
      - run: scripts/package-cli.sh "$TARGET"
      - uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
        with:
          name: cli-${{ matrix.target }}
          path: dist/

  lambda:
    needs: version
    strategy:
      matrix:
        include:
          - { architecture: x86_64, target: x86_64-unknown-linux-gnu }
          - { architecture: arm64, target: aarch64-unknown-linux-gnu }
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      ARCH: ${{ matrix.architecture }}
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@fbc6f3992d24b796d5a048ff273f7fcc4a7b6c09 # v5.1.0
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target "$TARGET"
      - uses: actions/setup-node@a0853c24544627f65ddf259abe73b1d18a591444 # v5.0.0
        with:
          node-version: 22
      - run: cargo fetch --locked
      - run: make package
      - run: scripts/bundle.sh "$ARCH"
      - uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
        with:
          name: lambda-${{ matrix.architecture }}
          path: dist/

  chart:
    needs: version
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@fbc6f3992d24b796d5a048ff273f7fcc4a7b6c09 # v5.1.0
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@add3a49764cedee8ee24e82dfde87f5bc2914462 # v2.0.7
      - run: scripts/install-tools.sh helm
      - run: .tools/helm/bin/helm package infra/helm/offramp --destination dist
      - uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
        with:
          name: chart
          path: dist/

  dependencies:
    needs: version
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@fbc6f3992d24b796d5a048ff273f7fcc4a7b6c09 # v5.1.0
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: mamba-org/setup-micromamba@add3a49764cedee8ee24e82dfde87f5bc2914462 # v2.0.7
      - run: make lint-dependencies audit sbom
      - uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
        with:
          name: sbom
          path: dist/

  publish:
    needs: [cli, lambda, chart, dependencies]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
      # For the provenance.
      id-token: write
      attestations: write
    env:
      # Such as REGISTRY/OWNER/offramp. Without it, the image is only attached to the release.
      IMAGE: ${{ vars.IMAGE_REPOSITORY }}
    steps:
      - uses: actions/checkout@fbc6f3992d24b796d5a048ff273f7fcc4a7b6c09 # v5.1.0
        with:
          persist-credentials: false
      - uses: actions/download-artifact@634f93cb2916e3fdff6788551b99b062d0335ce0 # v5.0.0
        with:
          path: dist
          merge-multiple: true
      - uses: docker/setup-buildx-action@8d2750c68a42422c14e847fe6c8ac0403b4cbd6f # v3.12.0
      - name: Build the exporter's image
        run: |
          mkdir -p image/amd64 image/arm64
          tar -xzf dist/offramp-x86_64-unknown-linux-musl.tar.gz -C image/amd64
          tar -xzf dist/offramp-aarch64-unknown-linux-musl.tar.gz -C image/arm64
          docker buildx build --file infra/image/Dockerfile --platform linux/amd64,linux/arm64 \
            --output type=oci,dest=dist/offramp-image.tar image
      - name: Push the image
        if: env.IMAGE != ''
        run: skopeo copy --all --dest-creds "$GITHUB_ACTOR:$TOKEN" oci-archive:dist/offramp-image.tar "docker://$IMAGE:${GITHUB_REF_NAME#v}"
        env:
          TOKEN: ${{ github.token }}
      - run: sha256sum offramp-* >SHA256SUMS
        working-directory: dist
      # GitHub signs for a private repository only on its Enterprise plan.
      - name: Sign the provenance of each file
        if: ${{ !github.event.repository.private }}
        uses: actions/attest-build-provenance@96278af6caaf10aea03fd8d33a09a777ca52d62f # v3.2.0
        with:
          subject-checksums: dist/SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
        env:
          GH_TOKEN: ${{ github.token }}
