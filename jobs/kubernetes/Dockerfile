# From the repository's root: docker build -f jobs/kubernetes/Dockerfile -t leansvm:0.3.0 .
FROM python:3.15-slim
RUN apt-get update && apt-get install -y --no-install-recommends libexpat1 && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md /src/
COPY pipeline /src/pipeline
RUN pip install --no-cache-dir /src && useradd --uid 1000 --create-home leansvm
COPY jobs/nightly.yaml /etc/leansvm/
USER 1000
# The demo compiles the kernels into the image. Another kind of processor compiles its own.
RUN leansvm demo /tmp/demo && leansvm run /tmp/demo/config.yaml && rm -r /tmp/demo
ENTRYPOINT ["leansvm"]
