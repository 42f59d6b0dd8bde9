"""Parse the text of a PTX kernel into instructions."""

import re
from functools import cache
from typing import NamedTuple


class Instruction(NamedTuple):
    guard: str  # a predicate, prefixed with "!" if negated; or empty
    name: str
    suffixes: tuple[str, ...]
    operands: tuple  # names and numbers as text, a tuple for {a, b}, and "[...]" for an address
    text: str


class Listing(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]
    parameter_bytes: int
    max_threads: int


_STATEMENT = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{([^}]*)\}|(\[[^\]]*\]|[^,\s]+)")


@cache
def parse(ptx):
    header, body = re.sub(r"//.*", "", ptx).partition(".entry")[2].split("{", 1)
    instructions, labels = [], {}
    for statement in body.split(";"):
        statement = re.sub(r"^[\s{}]+", "", statement)
        while label := re.match(r"(\$\w+):[\s{}]*", statement):
            labels[label[1]], statement = len(instructions), statement[label.end() :]
        if statement and not statement.startswith("."):
            guard, opcode, rest = _STATEMENT.fullmatch(statement).groups()
            operands = tuple(_parse_operand(*groups) for groups in _OPERAND.findall(rest))
            name, *suffixes = opcode.split(".")
            instructions.append(Instruction(guard or "", name, tuple(suffixes), operands, statement))
    parameter_bytes, max_threads = re.search(r"_param_0\[(\d+)\].*maxntid (\d+)", header, re.DOTALL).groups()
    return Listing(instructions, labels, int(parameter_bytes), int(max_threads))


def _parse_operand(vector, scalar):
    if scalar.startswith("["):
        return scalar
    names = tuple(name.strip() for name in (vector or scalar).split(","))
    return names if len(names) > 1 else names[0]
