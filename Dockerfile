# docker build --build-arg CLM_COMMIT=$(git rev-parse HEAD) --tag clm .

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
# The context has no .git, so this is where `clm --version` gets its commit.
ARG CLM_COMMIT
RUN cargo build --locked --release --package clm --bins
# The versions that the tests run, from their makers' releases.
RUN bin=$(scripts/lab-tools image) && mkdir /tools && cp --dereference "$bin"/* /tools/

FROM debian:bookworm-slim
# ssh needs its user in /etc/passwd. tini reaps what a git that has timed out leaves behind.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates git ipmitool openssh-client tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 65532 clm \
    && useradd --uid 65532 --gid 65532 --create-home --home-dir /var/lib/clm --shell /usr/sbin/nologin clm
COPY --from=build /src/target/release/clm /src/target/release/clm-agent /src/target/release/clm-plugin-ipmi \
    /usr/local/bin/
COPY --from=build /tools/ /usr/local/bin/
COPY LICENSE /usr/share/doc/clm/
LABEL org.opencontainers.image.title=clm \
    org.opencontainers.image.description="Keeps a fleet of Kubernetes clusters up to date" \
    org.opencontainers.image.licenses=MIT
USER 65532:65532
WORKDIR /var/lib/clm
EXPOSE 9090
ENTRYPOINT ["tini", "--", "clm"]
CMD ["--help"]
