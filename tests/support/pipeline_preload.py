"""Imports and compiles once in the fork server, so that each `ForkedProcess` starts quickly."""

import support.pipeline  # noqa: F401

import volstream.cli.app
import volstream.consumers.sinks.archive.portfolio_codec
import volstream.consumers.sinks.archive.writer
import volstream.pipelines.reload
import volstream.producers.bridge.service  # noqa: F401
from volstream.consumers.jobs import forecast_job, portfolio_job

forecast_job.compile_forecast_job()
portfolio_job.compile_portfolio_job()
