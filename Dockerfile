# One image for both programs. It has no entry point, so the command names the program:
#   docker run --rm kubetether:0.2.0 cloudcore --help
FROM python:3.11.11-slim-bookworm AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /source
RUN python -m venv --without-pip /opt/kubetether

# The dependencies have a layer of their own, which stays cached when the source changes.
COPY pyproject.toml constraints.txt ./
RUN python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' >/tmp/requirements.txt \
 && pip --python /opt/kubetether install --constraint constraints.txt --requirement /tmp/requirements.txt

COPY . .
RUN pip wheel --no-deps --wheel-dir /tmp/wheel . \
 && pip --python /opt/kubetether install --no-deps /tmp/wheel/*.whl

FROM python:3.11.11-slim-bookworm
LABEL org.opencontainers.image.title="kubetether"
COPY --from=build /opt/kubetether /opt/kubetether
# A new volume takes the owner of the folder that it is mounted on.
RUN echo 'kubetether:x:10001:10001::/var/lib/kubetether:/usr/sbin/nologin' >>/etc/passwd \
 && echo 'kubetether:x:10001:' >>/etc/group \
 && mkdir -p /var/lib/kubetether && chmod 0700 /var/lib/kubetether && chown 10001:10001 /var/lib/kubetether
ENV PATH=/opt/kubetether/bin:$PATH
# The base image has no compiled standard library, and our user may not write one. These runs compile much of it.
RUN cloudcore --help >/dev/null && edgecore --help >/dev/null
USER 10001:10001
CMD ["cloudcore", "--help"]
