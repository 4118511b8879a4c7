# From the repository's root:
#   docker build -f deploy/Dockerfile --target server -t laterank-server .
#   docker build -f deploy/Dockerfile --target node -t laterank-node .

FROM python:3.11-slim-bookworm AS python
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1

FROM python AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python AS runtime
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/laterank \
    --shell /usr/sbin/nologin laterank
# The root file system may be read-only, and Matplotlib wants a cache.
ENV MPLCONFIGDIR=/tmp/matplotlib
WORKDIR /var/lib/laterank
ENTRYPOINT ["laterank"]
CMD ["--help"]

# The agent alone, without ClickHouse, Arrow or Faust.
FROM runtime AS node
RUN --mount=type=bind,from=wheel,source=/wheels,target=/wheels \
    --mount=type=bind,from=wheel,source=/source,target=/source \
    pip install --no-deps /wheels/*.whl \
    && pip install --constraint /source/constraints.txt --requirement /source/deploy/node-requirements.txt
USER 10001:10001

FROM runtime AS server
RUN --mount=type=bind,from=wheel,source=/wheels,target=/wheels \
    --mount=type=bind,from=wheel,source=/source,target=/source \
    pip install --constraint /source/constraints.txt /wheels/*.whl
USER 10001:10001
