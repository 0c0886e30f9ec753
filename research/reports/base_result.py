"""Saves a result as Parquet files and a self-contained HTML report."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pandas as pd
import pyarrow.parquet
from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs

from ...stream.runtime.files import write_atomically
from ..errors import ResearchError
from .charts import ReportChart
from .tables import FAILURE_LABEL, TextTable

FORMAT_VERSION = 1
REPORT_FILE = "report.html"

# A string is a heading for the sections that follow it.
type ReportSection = TextTable | ReportChart | str


class ReportPage(NamedTuple):
    """The content of an HTML report."""

    headline: str
    summary: str
    notes: Sequence[str]
    sections: Sequence[ReportSection]


class ResearchResult(ABC):
    """Base class of results. Each of `table_names` is a DataFrame attribute, saved as NAME.parquet.

    Every file contains the marker `volstream-COMMAND`, and only files with that marker are overwritten.
    """

    command: ClassVar[str]
    table_names: ClassVar[tuple[str, ...]]

    @abstractmethod
    def build_report(self) -> ReportPage:
        """Return the content of the HTML report."""

    @abstractmethod
    def get_file_metadata(self) -> dict[str, Any]:
        """Return the metadata to store in each Parquet file."""

    @classmethod
    def validate_output_directory(cls, directory: Path) -> None:
        """Raise `ResearchError` if `directory` is not writable, or saving would overwrite unrelated files."""
        existing_directory = next(
            path for path in (directory.absolute(), *directory.absolute().parents) if path.exists()
        )
        try:
            tempfile.TemporaryFile(dir=existing_directory).close()
            for path in (directory / REPORT_FILE, *(directory / f"{name}.parquet" for name in cls.table_names)):
                if path.exists() and path.stat().st_size and not _has_marker(path, f"volstream-{cls.command}"):
                    raise ResearchError(
                        f"{path} is not from volstream {cls.command} and would be lost; choose another --out"
                    )
        except OSError as error:
            raise ResearchError(f"cannot write to the directory {directory}: {error.strerror}") from None

    def save(self, folder: str | Path) -> Path:
        """Write the Parquet files and the HTML report to the directory `folder`, and return the report's path."""
        directory = Path(folder)
        marker = f"volstream-{self.command}"
        page = self.build_report()
        self.validate_output_directory(directory)
        try:
            directory.mkdir(parents=True, exist_ok=True)
            for name in self.table_names:
                table: pd.DataFrame = getattr(self, name)
                table = table.reset_index(drop=table.index.name is None)
                table.attrs = {marker: {"format": FORMAT_VERSION, **self.get_file_metadata()}}
                with write_atomically(directory / f"{name}.parquet") as temporary_path:
                    table.to_parquet(temporary_path, index=False)
            with write_atomically(directory / REPORT_FILE) as temporary_path:
                temporary_path.write_text(_render_page(page, marker), "utf-8")
        except OSError as error:
            raise ResearchError(f"cannot write to {directory}: {error}") from None
        return directory / REPORT_FILE


def _has_marker(path: Path, marker: str) -> bool:
    if path.name == REPORT_FILE:
        return f'<meta name="{marker}"'.encode() in path.read_bytes()
    try:
        return marker in str(pyarrow.parquet.read_schema(path).metadata)
    except pyarrow.ArrowInvalid:
        return False


def _render_page(page: ReportPage, marker: str) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.tests["chart"] = lambda section: isinstance(section, ReportChart)
    source = files("volstream.research.reports").joinpath("template.html").read_text("utf-8")
    return environment.from_string(source).render(
        page=page,
        format_marker=marker,
        format_version=FORMAT_VERSION,
        failure_label=FAILURE_LABEL,
        plotly=get_plotlyjs(),
    )
