"""Reads one file as the data pipeline does."""

from titan.data.records.columns import TextColumn
from titan.data.records.read import reader_for


def read_passages(path, column=None, unit="file"):
    return reader_for(path).passages(TextColumn(column), unit)
