"""Reads back what `laterank report` wrote."""

import csv


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(path, name):
    return [row[name] for row in read_csv(path)]
