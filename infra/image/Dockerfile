# The context holds the static CLI as amd64/offramp and arm64/offramp. In a pod it needs no other file.
FROM scratch
ARG TARGETARCH
COPY $TARGETARCH/offramp $TARGETARCH/LICENSE /
USER 65534
ENTRYPOINT ["/offramp"]
CMD ["exporter", "--listen", ":9090"]
