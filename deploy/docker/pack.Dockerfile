# The Dataflow worker and the Flex Template's launcher in one image. It also serves as a Dask worker. No torch.
# The first image's tag must be the Beam version of constraints.txt.
FROM apache/beam_python3.11_sdk:2.78.0 AS beam
FROM gcr.io/dataflow-templates-base/python311-template-launcher-base:20260122-rc00 AS launcher

FROM python:3.11-slim
COPY --from=beam /opt/apache/beam /opt/apache/beam
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher
# The checkout is mounted and not copied, so the image holds only what pip installs.
RUN --mount=type=bind,target=/src,rw pip install --no-cache-dir -c /src/constraints.txt "/src[web,dataflow,dask,s3]"
COPY deploy/dataflow/launcher.py /src/deploy/dataflow/
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/src/deploy/dataflow/launcher.py
# The name that this image is pushed under. The launcher gives it to the workers, so both run the same code.
ARG IMAGE
ENV TOKENMILL_IMAGE=$IMAGE
# Beam starts a process for each vCPU already.
ENV TOKENIZERS_PARALLELISM=false RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1
ENTRYPOINT ["/opt/apache/beam/boot"]
