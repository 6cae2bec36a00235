# From the repository's root: docker build -f compose/Dockerfile --target consumer .
# BASE is any glibc image with Python 3.14 and its venv module. On 3.15, lz4 has no wheel and needs a C compiler.
ARG BASE=python:3.14-slim

FROM ${BASE} AS build
COPY . /src
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint /src/constraints.txt /src \
    && /opt/venv/bin/pip uninstall --yes pip

FROM ${BASE} AS common
COPY --from=build /opt/venv /opt/venv
# The web apps keep their workers' metrics in TMPDIR. /dev/shm stays writable under a read-only root.
ENV PATH=/opt/venv/bin:$PATH UA_HOST=0.0.0.0 TMPDIR=/dev/shm
USER 10001:10001
HEALTHCHECK --interval=15s --timeout=5s --start-period=15s CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', os.environ['UA_PORT']); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["user-activity"]

FROM common AS consumer
ENV UA_PORT=8081
EXPOSE 8081
CMD ["consumer"]

FROM common AS relay
ENV UA_PORT=8082
EXPOSE 8082
CMD ["relay"]

FROM common AS api
ENV UA_PORT=8080
EXPOSE 8080
CMD ["api"]

FROM common AS tracker
ENV UA_PORT=8083
EXPOSE 8083
CMD ["tracker"]

FROM common AS closer
ENV UA_PORT=8084
EXPOSE 8084
CMD ["closer"]
