# The image of every step, and of jobs on CPUs. From the repository's root:
#   docker build -f images/Dockerfile -t REGISTRY/kfp-finetune:0.1.0 .
ARG BASE_IMAGE=docker.io/library/python:3.11.9-slim-bookworm
FROM ${BASE_IMAGE}

COPY images/system.sh images/ssh_config images/sshd_config /etc/kfp-finetune/
RUN sh /etc/kfp-finetune/system.sh

# Empty: take torch from pip's own index, for a mirror that has the CPU build.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
COPY images/requirements.txt images/compile.sh /etc/kfp-finetune/
RUN pip install --no-cache-dir --no-compile ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch==2.13.0 \
    && pip install --no-cache-dir --no-compile --requirement /etc/kfp-finetune/requirements.txt \
    && sh /etc/kfp-finetune/compile.sh

# The steps' image always has the extras gguf and oci. Further ones are
# deepspeed or accelerate for those launchers, benchmarks for lm-eval, or several with commas.
ARG EXTRAS=train
COPY . /tmp/source
RUN pip install --no-cache-dir --constraint /etc/kfp-finetune/requirements.txt "/tmp/source[gguf,oci,$EXTRAS]" \
    && rm -r /tmp/source

USER 1000:1000
WORKDIR /home/trainer
