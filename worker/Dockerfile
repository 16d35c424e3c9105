# Build from the repository's root: docker build -f worker/Dockerfile .
FROM python:3.15-slim
WORKDIR /src
COPY pyproject.toml README.md ./
COPY governor governor
RUN pip install --no-cache-dir ".[dashboard,metrics]"
WORKDIR /app
COPY worker worker
USER nobody
CMD ["celery", "-A", "worker.app", "worker", "--queues", "celery,mail", "--concurrency", "4", "--loglevel", "info"]
