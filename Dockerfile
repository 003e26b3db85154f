FROM python:3.13-slim AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY outbox outbox
COPY recovery recovery
COPY tasks tasks
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir -c constraints.txt .

FROM python:3.13-slim
RUN useradd --uid 10001 --create-home outbox
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
ENV PYTHONPATH=/app CELERY_CONFIG_MODULE=celeryconfig
WORKDIR /app
COPY celeryconfig.py ./
USER 10001
CMD ["celery", "-A", "outbox", "worker"]
