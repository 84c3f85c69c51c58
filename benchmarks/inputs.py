"""Seeded input files of any size, for timing."""

import csv
import random


def write_rows(path, columns, rows):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(rows)
    return path


def _sample_operands(row_count):
    rng = random.Random(row_count)
    return [divmod(number, 1000) for number in rng.sample(range(1000 * 1000), row_count)]


def write_claims(path, row_count):
    rows = (
        (f"{left} plus {right} is {left + right + row % 2}.", row % 2 == 0, row // 2)
        for row, (left, right) in enumerate(_sample_operands(row_count))
    )
    return write_rows(path, ("statement", "label", "group"), rows)


def write_questions(path, row_count):
    rows = (
        (f"What is {left} plus {right}?", ("Yes", "No")[left % 2])
        for left, right in _sample_operands(row_count)
    )
    return write_rows(path, ("question", "answer"), rows)


def write_margins(path, row_count, group_count):
    rng = random.Random(row_count)
    rows = (
        (row % 2, rng.gauss(3 + row % 2, 1), row * group_count // row_count)
        for row in range(row_count)
    )
    return write_rows(path, ("label", "margin", "group"), rows)
