# From the repository's root: docker build -f deploy/Dockerfile -t volstream:0.2.0 .
FROM python:3.14-slim AS build
# gssapi has no Linux wheel.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev libkrb5-dev
COPY . /source
RUN python -m venv /opt/volstream \
    && /opt/volstream/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[aws,kerberos]"

FROM python:3.14-slim
RUN apt-get update && apt-get install --yes --no-install-recommends libgssapi-krb5-2 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/volstream /opt/volstream
RUN useradd --uid 10001 --create-home volstream && install -d -o volstream /archive
USER 10001
WORKDIR /home/volstream
# Kernels are compiled for a generic CPU, so that the host that runs the image does not recompile them.
ENV PATH=/opt/volstream/bin:$PATH \
    VOLSTREAM_CACHE=/home/volstream/cache \
    NUMBA_CPU_NAME=generic
RUN ["volstream", "demo"]
RUN ["python", "-c", "from volstream.stream.calendar.calendars import get_calendar; get_calendar('XNYS').get_bar_ends([0])"]
RUN ["python", "-c", "from volstream.consumers.jobs import forecast_job, portfolio_job; forecast_job.compile_forecast_job(); portfolio_job.compile_portfolio_job()"]
ENTRYPOINT ["volstream"]
CMD ["--help"]
