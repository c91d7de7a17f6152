# Any image with Python 3.14, its venv module and glibc 2.28 or newer.
ARG BASE=python:3.14-slim-trixie

FROM ${BASE} AS build
ENV PATH=/opt/nearkin/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1 NEARKIN_PORTABLE_KERNELS=1
WORKDIR /src
COPY . .
# Lighter extras for any target, such as onnx,parquet,cluster.
ARG EXTRAS=
RUN --mount=type=cache,target=/root/.cache/pip \
    python3 -m venv /opt/nearkin \
    && /opt/nearkin/bin/pip install --only-binary=:all: -c constraints.txt ".${EXTRAS:+[$EXTRAS]}"
RUN python -m nearkin.gallery.warmup

FROM build AS build-images
RUN --mount=type=cache,target=/root/.cache/pip \
    pip install --only-binary=:all: -c constraints.txt ".[images,onnx]" \
    && python -m nearkin.gallery.warmup

FROM ${BASE} AS runtime
ENV PATH=/opt/nearkin/bin:$PATH NEARKIN_PORTABLE_KERNELS=1 NEARKIN_HOST=0.0.0.0
RUN useradd --uid 10001 --user-group --no-create-home nearkin \
    && install -d -o nearkin -g nearkin /srv/index_data
# With index_data/ mounted here, a gallery has the same relative path as in a clone.
WORKDIR /srv
USER 10001:10001
EXPOSE 8000
# The start period allows for a large gallery, and for a CPU that needs the kernels compiled again.
HEALTHCHECK --interval=10s --timeout=10s --start-period=180s CMD ["nearkin", "health"]
ENTRYPOINT ["nearkin"]
CMD ["serve"]

# With PyTorch, transformers, timm and ONNX Runtime, to embed pictures.
FROM runtime AS images
# PyTorch asks for the user's name, which a `--user` of the host's does not have in here.
ENV HF_HOME=/tmp/huggingface USER=nearkin
COPY --from=build-images /opt/nearkin /opt/nearkin

FROM runtime AS server
COPY --from=build /opt/nearkin /opt/nearkin
