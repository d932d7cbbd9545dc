# A tag such as v0.2.0 publishes the archives and the image. A run by hand builds them, and publishes nothing.
name: Release

on:
  push:
    tags: ["v[0-9]*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    uses: ./.github/workflows/ci.yml

  archive:
    strategy:
      matrix:
        include:
          # A binary needs a glibc about as new as the one that it was built on, so Linux builds on an old one.
          - { platform: x86_64-linux, runner: ubuntu-24.04, container: "rust:1.95-bookworm" }
          - { platform: aarch64-linux, runner: ubuntu-24.04-arm, container: "rust:1.95-bookworm" }
          - { platform: x86_64-macos, runner: macos-15-intel, container: "" }
          - { platform: aarch64-macos, runner: macos-15, container: "" }
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    timeout-minutes: 60
    env:
      PLATFORM: ${{ matrix.platform }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Install Rust
        if: runner.os == 'macOS'
        run: |
          rustup toolchain install 1.95 --profile minimal
          rustup default 1.95
      - run: cargo xtask dist
      - name: Try the archive
        run: |
          mkdir unpacked
          tar -xzf target/dist/postrider-*-"$PLATFORM".tar.gz -C unpacked --strip-components=1
          unpacked/postrider check --offline --config unpacked/examples/postrider.toml
      - name: Compare the version with the tag
        if: github.event_name == 'push'
        run: diff <(unpacked/postrider --version) <(echo "postrider ${GITHUB_REF_NAME#v}")
      - name: Check that glibc 2.34 is enough
        if: runner.os == 'Linux'
        run: |
          newest=$(readelf --version-info unpacked/postrider | grep -o 'GLIBC_2\.[0-9]*' | cut -d . -f 2 | sort -n | tail -1)
          echo "It needs glibc 2.$newest."
          test "$newest" -le 34
      - uses: actions/upload-artifact@v6
        with:
          name: archive-${{ matrix.platform }}
          path: target/dist/*.tar.gz
          if-no-files-found: error

  image:
    needs: archive
    strategy:
      matrix:
        include:
          - { platform: x86_64-linux, runner: ubuntu-24.04, architecture: amd64 }
          - { platform: aarch64-linux, runner: ubuntu-24.04-arm, architecture: arm64 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 15
    env:
      ARCHITECTURE: ${{ matrix.architecture }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          name: archive-${{ matrix.platform }}
      - name: Build the image around the archive's binary
        run: |
          mkdir unpacked
          tar -xzf postrider-*.tar.gz -C unpacked --strip-components=1
          docker buildx build --load --provenance=false --build-context build=unpacked \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" \
            --tag "postrider:$ARCHITECTURE" .
      - name: Try the image
        run: |
          docker run --rm --read-only --network=none --volume "$PWD/examples:/examples:ro" \
            "postrider:$ARCHITECTURE" check --offline --config /examples/postrider.toml
          docker save --output "$ARCHITECTURE.tar" "postrider:$ARCHITECTURE"
      - uses: actions/upload-artifact@v6
        with:
          name: image-${{ matrix.architecture }}
          path: ${{ matrix.architecture }}.tar
          if-no-files-found: error

  # Only this job may write, and it runs none of the project's code.
  publish:
    if: github.event_name == 'push'
    needs: [test, archive, image]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v7
        with:
          merge-multiple: true
      - name: Push the image
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}"
          version="${GITHUB_REF_NAME#v}"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          for architecture in amd64 arm64; do
            docker load --input "$architecture.tar"
            docker tag "postrider:$architecture" "$image:$version-$architecture"
            docker push "$image:$version-$architecture"
          done
          docker buildx imagetools create --tag "$image:$version" "$image:$version-amd64" "$image:$version-arm64"
      - name: Create the release
        run: |
          sha256sum postrider-*.tar.gz > SHA256SUMS
          options=(--verify-tag --notes "CHANGELOG.md, in each archive, lists the changes and the steps of an upgrade.")
          if [[ $GITHUB_REF_NAME == *-* ]]; then options+=(--prerelease); fi
          gh release create "$GITHUB_REF_NAME" "${options[@]}" postrider-*.tar.gz SHA256SUMS
