# A release puts its archive's folder in the place of this stage, with `--build-context build=FOLDER`.
FROM rust:1.95-trixie AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked && cp target/release/postrider /postrider

# glibc and CA certificates, and no shell. It gets security fixes for as long as Debian 13 has regular
# support, which is planned until August 2028. The stage above must not use a newer Debian.
FROM gcr.io/distroless/cc-debian13:nonroot
COPY --from=build /postrider /usr/local/bin/postrider
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
# The default, 127.0.0.1, can't be reached from outside the container.
ENV POSTRIDER_LISTEN=0.0.0.0:9877
EXPOSE 9877
ENTRYPOINT ["postrider"]
CMD ["run"]
