"""Ways to corrupt a stored file."""

import re


def _flip_bit(path):
    """Change a digit, or else a byte, in the second half, so that the file usually parses."""
    content = bytearray(path.read_bytes())
    midpoint = len(content) // 2
    digit = re.compile(rb"(?<=\.\d)\d").search(content, midpoint)
    content[digit.start() if digit else len(content) - 20] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "altered": _flip_bit,
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
}
