# Runs the tests. With `--gpus all`, `make test-gpu` runs in it too.
FROM python:3.11-slim
RUN apt-get update && apt-get install -y --no-install-recommends g++ git make && rm -rf /var/lib/apt/lists/*
WORKDIR /src
# This is only what .dockerignore lets through.
COPY . .
RUN make install
CMD ["make", "test"]
