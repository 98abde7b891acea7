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
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Check that the tag matches both manifests
        run: |
          rust=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
          cdk=$(jq -r .version infra/cdk/package.json)
          if [ "$GITHUB_REF_NAME" != "v$rust" ] || [ "$rust" != "$cdk" ]; then
            echo "::error::The tag is $GITHUB_REF_NAME, Cargo.toml has $rust and package.json has $cdk"
            exit 1
          fi

  cli:
    needs: version
    strategy:
      matrix:
        # The older Ubuntu gives binaries that start on older C libraries.
        include:
          - { runner: ubuntu-22.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-22.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, target: x86_64-apple-darwin }
          - { runner: macos-15, target: aarch64-apple-darwin }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target "$TARGET"
      - run: cargo build --locked --release --target "$TARGET" -p offramp
      - run: |
          mkdir dist
          tar -czf "dist/offramp-$TARGET.tar.gz" LICENSE -C "target/$TARGET/release" offramp
      - uses: actions/upload-artifact@v4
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
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target "$TARGET"
      - uses: actions/setup-node@v5
        with:
          node-version: 22
      - run: cargo fetch --locked
      - run: make package
      - run: scripts/bundle.sh "$ARCH"
      - uses: actions/upload-artifact@v4
        with:
          name: lambda-${{ matrix.architecture }}
          path: dist/

  publish:
    needs: [cli, lambda]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - run: sha256sum offramp-* >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes offramp-* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
